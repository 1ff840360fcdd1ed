#!/usr/bin/env bash
# Builds DIR: torch-xla with its torch. With micromamba, torch is conda-forge's CPU build;
# without, it is PyPI's, which brings gigabytes of CUDA libraries.
set -euo pipefail

home=$(realpath -m "${1:?usage: xla.sh DIR}")
torch=2.9.1
recipe="torch==$torch torch-xla==2.9.0"

if [[ ! -x $home/bin/python || $(cat "$home/recipe" 2>/dev/null) != "$recipe" ]]; then
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$home" --channel conda-forge \
      "$("$(dirname "$0")/conda_python.sh")" pip "pytorch=$torch=cpu_generic*"
  else
    "${PYTHON:-python3}" -m venv "$home"
  fi
  # shellcheck disable=SC2086
  "$home/bin/python" -m pip install --quiet $recipe
  echo "$recipe" >"$home/recipe"
fi
