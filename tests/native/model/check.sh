#!/usr/bin/env bash
# Checks the models exhaustively with Spin, and that it finds each fault that they can be given.
# Usage: check.sh BUILD_FOLDER
set -euo pipefail
models=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/model" && cd "$1/model"

# Usage: check MODEL FAULTS [DEFINE]
check() {
  for fault in $(seq 0 "$2"); do
    spin -DFAULT="$fault" ${3:+-D$3} -a "$models/$1.pml" >/dev/null
    cc -w -DSAFETY -DVECTORSZ=4096 -o pan pan.c
    ./pan -m100000 -w20 >report.txt || true
    if ((fault == 0)); then
      grep -q "errors: 0" report.txt && ! grep -Eq "not completed|too small" report.txt
    else
      grep -Eq "assertion violated|invalid end state \(at" report.txt
    fi || { cat report.txt && echo "$1 ${3:-} with fault $fault: not as expected" && exit 1; }
    ((fault)) || states=$(awk '/states, stored/ { print $1 }' report.txt)
  done
  echo "$1${3:+ with $3}: safe in $states states, and $2 faults found"
}

check flags 3
check flags 3 DOMAINS
check pair 3
check eager 4
check trade 4
check wake 2
