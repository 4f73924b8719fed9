#!/usr/bin/env bash
# Installs attnmask and its test tools into .venv, unless that is up to date. PYTHON names the interpreter to use.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -n $(find pyproject.toml setup.py CMakeLists.txt csrc -newer .venv/installed 2>&1) ]]; then
  [[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet uv
  .venv/bin/uv pip install --python .venv --reinstall-package attnmask --editable '.[test]'
  touch .venv/installed
fi
