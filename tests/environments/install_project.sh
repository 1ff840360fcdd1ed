#!/usr/bin/env bash
# Installs the working tree and its test tools into the environment DIR, which has its own torch.
# The build stays in DIR, so that a second run compiles only what has changed.
set -euo pipefail

home=$(realpath "${1:?usage: install_project.sh DIR}")
cd "$(dirname "$0")/../.."
export PATH=$home/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1

grep -v '^torch==' requirements-dev.txt >"$home/constraints.txt"
python -m pip install --quiet --constraint "$home/constraints.txt" \
  cmake ninja nanobind scikit-build-core numpy pytest pytest-timeout
python -m pip install --quiet --no-build-isolation --config-settings "build-dir=$home/build" .
