#!/usr/bin/env bash
# Builds an environment in DIR with that release of torch and what the tests import.
set -euo pipefail

version=${1:?usage: torch.sh VERSION DIR}
home=$(realpath -m "${2:?usage: torch.sh VERSION DIR}")

[[ -x $home/bin/python ]] || "${PYTHON:-python3}" -m venv "$home"
"$home/bin/python" -m pip install --quiet "torch==$version" \
  matplotlib expecttest transformers accelerate
