"""Fuses the attention layers that projects copy from Deformable DETR and mmcv."""
