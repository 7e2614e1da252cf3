"""Writes the folders. They hold no kernel, only imports from the installed warpgather."""

from __future__ import annotations

import base64
import hashlib
import json
import shlex
from pathlib import Path
from typing import Mapping, Sequence

_HEADER = "# Written by `warpgather kernels`. It needs warpgather to be installed.\n"
_BACKENDS = ("cpu", "cuda")


def _imports(*names: str) -> str:
    lines = (f"from warpgather.compat._hub.exports import {name}\n" for name in names)
    return _HEADER + "".join(lines)


# The files of each kernel's package.
_KERNELS = {
    "deformable-detr": {
        "__init__.py": _imports("ms_deform_attn_backward", "ms_deform_attn_forward")
        + "\nfrom . import layers\n",
        "layers.py": _imports(
            "MultiScaleDeformableAttention", "MultiScaleDeformableAttentionFunction"
        ),
    },
    "yoso": {"__init__.py": _imports("fast_hash", "lsh_cumulation", "lsh_weighted_cumulation")},
}


def write(folder: Path) -> list[Path]:
    """Returns the kernels' folders. Raises FileExistsError, before any change, if one is taken."""
    roots = [folder.absolute() / name for name in _KERNELS]
    for root in roots:
        if not _is_free(root):
            raise FileExistsError(
                f"DIR must have no {root.name} but one that this command wrote, but {root} holds "
                "something else. Move it, or choose another folder"
            )
    for root in roots:
        for name, text in _files(root.name).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    return roots


def instructions(roots: Sequence[Path]) -> str:
    pairs = ":".join(f"kernels-community/{root.name}={root}" for root in roots)
    return (
        "".join(f"Wrote {root}\n" for root in roots)
        + f"To have get_kernel load them:\n  export LOCAL_KERNELS={shlex.quote(pairs)}"
    )


def _is_free(root: Path) -> bool:
    if not root.exists() or (root.is_dir() and not any(root.iterdir())):
        return True
    first = root / next(iter(_files(root.name)))
    return first.is_file() and first.read_bytes().startswith(_HEADER.encode())


def _files(kernel: str) -> dict[str, str]:
    package = kernel.replace("-", "_")
    # Older releases of `kernels` look for the package one folder down.
    variant = {
        f"{place}{n}": text for place in ("", f"{package}/") for n, text in _KERNELS[kernel].items()
    }
    files: dict[str, str] = {}
    for backend in _BACKENDS:
        contents = {**variant, "metadata.json": _metadata(kernel, backend, variant)}
        files.update({f"build/torch-{backend}/{name}": text for name, text in contents.items()})
    benchmark = Path(__file__).with_name("benchmarks") / f"{package}.py"
    return {**files, "benchmarks/benchmark.py": _HEADER + benchmark.read_text()}


def _metadata(kernel: str, backend: str, files: Mapping[str, str]) -> str:
    hashes = {
        name: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for name, text in files.items()
    }
    fields = {
        "name": kernel,
        "id": f"_{kernel.replace('-', '_')}_{backend}_warpgather",
        "version": 1,
        "license": "Apache-2.0",
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    return json.dumps(fields, indent=2) + "\n"
