"""warpgather's operators behind the interfaces of other libraries."""
