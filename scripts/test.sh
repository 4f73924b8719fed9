#!/usr/bin/env bash
# Sets up and runs the tests. Arguments go to pytest: `-m slow` runs the ones that are left out by default.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n auto --dist loadfile "$@"
