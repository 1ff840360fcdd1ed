#!/usr/bin/env bash
# Builds and runs the core's tests. Usage: run.sh thread|address|aarch64 BUILD_FOLDER [PYTHON]
# With a Python that has the development requirements, they include the transport over UCX.
set -euo pipefail
variant=$1 build=$2/$1
options=() runner=()
case $variant in
  thread)
    # The one fence only orders a wake-up, so it does not matter that the sanitizer ignores it.
    flags="-fsanitize=thread -Wno-tsan"
    runner=(setarch "$(uname -m)" --addr-no-randomize) # GCC 12's runtime predates wider ASLR
    ;;
  address)
    flags="-fsanitize=address,undefined -fno-sanitize-recover=all"
    runner=(setarch "$(uname -m)" --addr-no-randomize)
    ;;
  aarch64)
    flags=""
    options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
      -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
    runner=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
    ;;
  *) echo "unknown variant '$variant': use thread, address or aarch64" >&2 && exit 2 ;;
esac
cmake -S "$(dirname "$0")" -B "$build" -G Ninja -DCMAKE_CXX_FLAGS="-O1 -g1 $flags" "${options[@]}" \
  -DPython_EXECUTABLE="${3:-}" --log-level=WARNING
cmake --build "$build" --parallel "$(nproc)"
TSAN_OPTIONS=halt_on_error=1 "${runner[@]}" "$build/shm_tests"
