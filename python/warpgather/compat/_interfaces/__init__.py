"""A file for each interface that `install` replaces. It finds them all, and reads their RULES."""
