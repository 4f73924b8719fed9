#!/usr/bin/env bash
# Sets up, trains a small language model on packed text, and runs a short benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
.venv/bin/python examples/train_packed.py
.venv/bin/attnmask bench --quick
