#!/usr/bin/env bash
# Usage: check_install.sh PYTHON PACKAGE [REQUIREMENT...]
# Installs a wheel, an sdist or a URL into a new environment outside the tree, and checks it there.
# The requirements are installed first, and must stay as they are.
set -euo pipefail
python=$1 package=$2
shift 2
if [ -e "$package" ]; then package=$(realpath "$package"); fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m venv "$scratch/environment"
cd "$scratch"
unset PYTHONPATH
if [ $# -gt 0 ]; then environment/bin/pip install --quiet --no-compile "$@"; fi
environment/bin/pip install --quiet --no-compile "$package"
if [ $# -gt 0 ]; then environment/bin/pip install --quiet --no-index "$@"; fi
environment/bin/warpgather check
