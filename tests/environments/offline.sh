#!/usr/bin/env bash
# Builds the working tree into the environment DIR with no network. Everything else, torch and the
# build tools too, is borrowed from $PYTHON (default: python3), whose packages stay as they are.
set -euo pipefail

home=$(realpath -m "${1:?usage: offline.sh DIR}")
python=${PYTHON:-python3}
cd "$(dirname "$0")/../.."

missing=$("$python" -c 'from importlib.util import find_spec
needed = "torch numpy cloudpickle tabulate tqdm pip nanobind scikit_build_core"
print(*(name for name in needed.split() if not find_spec(name)))')
if [[ $missing ]]; then
  echo "$python lacks $missing: install that, or set PYTHON to another interpreter" >&2
  exit 1
fi

"$python" -m venv --without-pip "$home"
# A plain path runs no .pth file there, so an editable install of this project stays out of sight.
"$python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
  >"$("$home/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
PATH=$PATH:$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))') \
  "$home/bin/python" -m pip install --quiet --no-index --no-deps --no-build-isolation \
  --ignore-installed --disable-pip-version-check --config-settings "build-dir=$home/build" .
