"""`warpgather run`. Each of its Python processes has the folder `startup` on its path."""
