"""`accelerate`, `compat.install` and `run`, which put our kernels into other people's code.

The rule for all three: the same numbers as the code that was replaced; that code runs wherever ours
cannot or would be slower; and the report is true.
"""
