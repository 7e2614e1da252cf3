#!/usr/bin/env bash
# Usage: build.sh PYTHON ARCHITECTURE
# Builds a wheel in build/as-ARCHITECTURE, which has that GPU's code and limits on one of 9.0.
set -euo pipefail
python=$1
architecture=${2:?must be 7.5, 8.0, 8.6 or 12.0}
folder=$PWD/build/as-$architecture
# Later architectures share the source of 9.0.
code=$(printf '%s\n' "$architecture" 9.0 | sort -n | head -n 1)

mkdir -p "$folder"
nvcc -Xcompiler=-fPIC,-fvisibility=hidden -DPRETENDED="${architecture/./}" \
  -c tests/native/other_gpus/pretend.cpp -o "$folder/pretend.o"
# The build does not know that the library depends on an object in LDFLAGS.
rm -f "$folder/objects/bindings/torch/libwarpgather_kernels.so"
TORCH_CUDA_ARCH_LIST=$code \
  CUDAFLAGS="-gencode=arch=compute_${code/./},code=sm_90" \
  LDFLAGS="$folder/pretend.o -Wl,--wrap=cudaDeviceGetAttribute,--wrap=cudaFuncSetAttribute" \
  "$python" -m pip wheel --no-deps --no-build-isolation --wheel-dir "$folder" \
  --config-settings build-dir="$folder/objects" .
