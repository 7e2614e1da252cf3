"""Which modules are worth a look. Any Python 3 may import this, without PyTorch."""

from typing import Any

_WORDS = (
    b"grid_sample",
    b"spatial_shape",
    b"sampling_offsets",
    b"ms_deform_attn",
    b"deformable_agg",
    b"geometric_kernel",
    b"dcnv3_forward",
    b"dcnv4_forward",
)


def may_sample(spec: Any) -> bool:
    """Whether its source has a word that samplers, or the code around an extension, have."""
    if spec is None or not str(spec.origin).endswith(".py"):
        return False
    try:
        with open(spec.origin, "rb") as file:
            source = file.read()
    except OSError:  # As in a zip file.
        return False
    return any(word in source for word in _WORDS)
