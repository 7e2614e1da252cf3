"""Grounding DINO's extension."""

from warpgather._patching.libraries.deformable_detr import EXTENSION
from warpgather._patching.rules import Provide

RULES = [Provide("*.groundingdino._C", EXTENSION)]
