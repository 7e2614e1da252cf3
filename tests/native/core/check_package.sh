#!/usr/bin/env bash
# Installs the build in $1, moves the package, and builds and runs a copy of examples/native against
# it, all outside the tree. $2 is "cuda" or "cpu": what the package must offer. The rest goes to the
# programs.
set -euo pipefail
build=$1 kind=$2
shift 2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$build" --prefix "$scratch/installed" >/dev/null
mv "$scratch/installed" "$scratch/package"
cp -r "$(dirname "$0")/../../../examples/native" "$scratch/example"
warnings="-Wall -Wextra -Wpedantic -Werror"
cmake -S "$scratch/example" -B "$scratch/build" -G Ninja -DCMAKE_PREFIX_PATH="$scratch/package" \
  -DCMAKE_C_STANDARD=99 -DCMAKE_C_FLAGS="$warnings" -DCMAKE_CXX_FLAGS="$warnings"

# The example would do without the component.
found=$(grep -q WITH_CUDA "$scratch/build/build.ninja" && echo cuda || echo cpu)
if [ "$found" != "$kind" ]; then
  echo "The package should be for $kind, but the example found one for $found." >&2
  exit 1
fi

cmake --build "$scratch/build"
"$scratch/build/from_c" "$@"
"$scratch/build/from_cpp" "$@"
