#!/usr/bin/env bash
# Builds DIR, of about 7 GB: Intel's extension with its torch, from PyPI.
set -euo pipefail

home=$(realpath -m "${1:?usage: ipex.sh DIR}")
recipe="torch==2.8.0 intel-extension-for-pytorch==2.8.0"

if [[ ! -x $home/bin/python || $(cat "$home/recipe" 2>/dev/null) != "$recipe" ]]; then
  "${PYTHON:-python3}" -m venv "$home"
  # shellcheck disable=SC2086
  "$home/bin/python" -m pip install --quiet $recipe
  echo "$recipe" >"$home/recipe"
fi
