#!/usr/bin/env bash
# Builds DIR for one part of tests/integrations, and fetches the model.
set -euo pipefail

usage="usage: integrations.sh trainers|vllm|sglang DIR"
part=${1:?$usage}
home=$(realpath -m "${2:?$usage}")
here=$(dirname "$0")

install() { "$home/bin/python" -m pip install --quiet "$@"; }
with_torch() {
  [[ -x $home/bin/python ]] || "${PYTHON:-python3}" -m venv "$home"
  install "torch==$1"
}
fetch() {
  HF_HUB_DISABLE_TELEMETRY=1 "$home/bin/python" -c 'import sys, transformers
for kind in transformers.AutoTokenizer, transformers.AutoModelForCausalLM:
    kind.from_pretrained(sys.argv[1])' "$1"
}

case $part in
trainers)
  with_torch "${TORCH:-2.13.0}"
  install --upgrade setuptools wheel ninja
  DS_ACCELERATOR=cpu install --no-build-isolation transformers==5.27.1 accelerate==1.16.0 \
    deepspeed==0.20.3 lightning==2.6.6 'ray[train]==2.61.0'
  fetch HuggingFaceTB/SmolLM2-135M-Instruct
  ;;
vllm)
  with_torch 2.13.0
  "$here/integrations_vllm.sh" "$home"
  fetch openai-community/gpt2
  ;;
sglang)
  # SGLang imports torchvision, whose only build for a CPU torch is conda-forge's.
  [[ -x $home/bin/python ]] || micromamba create --yes --quiet --prefix "$home" \
    --channel conda-forge "$("$here/conda_python.sh")" pip 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'
  # Its wheel requires CUDA's packages. These are the ones that it imports on the CPU.
  install --no-deps sglang==1.0.1
  install --no-warn-conflicts transformers==5.19.0 compressed-tensors==0.18.0 openai==2.8.0 \
    aiohttp apache-tvm-ffi==0.1.11 blake3 einops fastapi gguf IPython 'meteorjson<4' msgspec partial_json_parser \
    prometheus-client psutil pybase64 python-multipart pyzmq requests scipy sentencepiece \
    setproctitle tiktoken triton uvicorn uvloop xxhash
  ;;
*)
  echo "$usage" >&2
  exit 2
  ;;
esac
