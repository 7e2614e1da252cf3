"""detrex's extension, without which it swaps its attention layer for one that raises."""

from warpgather._patching.libraries.deformable_detr import EXTENSION
from warpgather._patching.rules import Provide

RULES = [Provide("detrex._C", EXTENSION, has_other_operators=True)]
