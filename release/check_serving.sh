#!/usr/bin/env bash
# Usage: check_serving.sh PYTHON WHEEL
# Installs the package for ONNX Runtime into a new environment, and opens a fused model there.
set -euo pipefail
python=$1 wheel=$(realpath "$2")
model=$(realpath "$(dirname "$0")/../tests/stored/format_1/fused.onnx")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m venv "$scratch/environment"
cd "$scratch"
unset PYTHONPATH
environment/bin/pip install --quiet --no-compile "$wheel"
environment/bin/python - "$model" <<'END'
import importlib.util, sys
import warpgather_onnxruntime

assert importlib.util.find_spec("torch") is None
session = warpgather_onnxruntime.session(sys.argv[1])
print("Opened a model with the inputs", [one.name for one in session.get_inputs()])
END
