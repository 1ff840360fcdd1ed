#!/usr/bin/env bash
# Installs the sdist, the wheel built from it and a git URL, each outside the checkout, and runs the
# benchmark from each. Usage: packaging.sh PYTHON, where PYTHON has torch and `build`.
set -euo pipefail
python=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m build --outdir "$work/dist" "$root" # the sdist, then the wheel from the sdist
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cd "$work"
for source in dist/*.tar.gz dist/*.whl "git+file://$root"; do
  rm -rf env
  "$python" -m venv env
  # torch is borrowed. A folder added like this has its .pth files ignored, and so the checkout.
  echo "$packages" >"$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torch.pth"
  env/bin/pip install --quiet --ignore-installed --no-deps "$source"
  env/bin/python -c 'import commbackend_shm._core as core, sys; assert core.__file__.startswith(sys.prefix)'
  env/bin/commbackend bench shm ucx -e 1K
done
