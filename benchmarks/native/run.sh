#!/usr/bin/env bash
# Builds and runs the core's benchmarks. Usage: run.sh kernels|share|lines [REVISION]
# With a git revision, `kernels` also times that revision's kernels.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) build=${BUILD:-build/native/benchmarks} earlier=""
if [[ $# -gt 1 ]]; then
  earlier=$(realpath -m "$build/$2")
  mkdir -p "$earlier"
  git -C "$here/../.." archive "$2:backends/commbackend_shm/csrc" | tar -x -C "$earlier"
fi
cmake -S "$here" -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DEARLIER="$earlier" >/dev/null
cmake --build "$build" --target "$1" >&2
"$build/$1"
