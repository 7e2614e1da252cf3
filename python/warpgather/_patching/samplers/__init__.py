"""Other libraries' pure-PyTorch sampling functions: how to know one, and what takes its place."""
