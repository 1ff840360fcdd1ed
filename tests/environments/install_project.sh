#!/usr/bin/env bash
# Installs WHEEL and the test tools into the environment DIR, which has its own torch.
set -euo pipefail

usage="usage: install_project.sh DIR WHEEL"
home=${1:?$usage} wheel=${2:?$usage}
export PIP_DISABLE_PIP_VERSION_CHECK=1

grep -v '^torch==' "$(dirname "$0")/../../requirements-dev.txt" >"$home/constraints.txt"
"$home/bin/python" -m pip install --quiet --constraint "$home/constraints.txt" \
  numpy pytest pytest-timeout "$wheel"
# The version stays the same when the tree changes.
"$home/bin/python" -m pip install --quiet --force-reinstall --no-deps "$wheel"
