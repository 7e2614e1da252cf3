"""A module for each library whose layers `accelerate` knows."""
