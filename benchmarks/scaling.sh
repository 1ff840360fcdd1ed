#!/usr/bin/env bash
# Builds the package with no network, and runs scaling.py, which takes the arguments.
# It needs torch and the build tools in $PYTHON.
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
"$root/tests/environments/offline.sh" "$root/build/offline"
exec "$root/build/offline/bin/python" "$root/benchmarks/scaling.py" "$@"
