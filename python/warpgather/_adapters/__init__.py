"""A module for each kind of layer that `accelerate` knows."""
