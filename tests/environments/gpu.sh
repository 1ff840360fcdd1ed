#!/usr/bin/env bash
# Builds the package with no network, tests nccl on this machine's GPUs, and times a call against
# torch's. It needs torch, pytest and the build tools in $PYTHON. The arguments go to pytest.
set -euo pipefail

cd "$(dirname "$0")/../.."
home=$PWD/build/offline
tests/environments/offline.sh "$home"
# From elsewhere, so that the installed package is the one that is tested.
cd "$home"
bin/python -c 'from commbackend_torch import TorchNCCLBackend
raise SystemExit(TorchNCCLBackend.unavailable_reason())'

tests=$OLDPWD/tests/backends/accelerators status=0
bin/python -m pytest "$tests" -k 'nccl' -rs --basetemp "$OLDPWD/build/gpu" "$@" || status=$?
bin/python "$tests/call_cost.py"
exit $status
