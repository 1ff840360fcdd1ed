#!/usr/bin/env bash
# Builds vLLM for the CPU into the environment DIR, which has torch. It needs AVX2.
#
# PyPI's wheels are for CUDA, and vLLM's own build clones oneDNN and compiles every kernel three
# times. This compiles the kernels once, without oneDNN, so that linear layers fall back to torch's,
# and with attention for one head size. vLLM's own all-reduce is unchanged.
set -euo pipefail

home=$(realpath "${1:?usage: integrations_vllm.sh DIR}")
version=0.30.0
source=$home/vllm-$version
export PATH=$home/bin:$PATH

# No device, so setup.py compiles nothing. Its Rust front end is optional.
export VLLM_TARGET_DEVICE=empty CARGO=false RUSTC=false
if [[ ! -d $source ]]; then
  pip install --quiet setuptools==77.0.3 setuptools-scm setuptools-rust wheel regex
  VLLM_VERSION_OVERRIDE=$version pip download --quiet --no-deps --no-build-isolation \
    --no-binary vllm --dest "$home" "vllm==$version"
  tar --extract --file "$source.tar.gz" --directory "$home"
fi
cd "$source"
python -I -c 'import importlib.metadata as m; m.version("vllm")' 2>/dev/null ||
  VLLM_VERSION_OVERRIDE=$version+cpu pip install --quiet --no-build-isolation . numba==0.65.0

if [[ ! -f csrc/cpu/cpu_attn_dispatch_generated.h ]]; then
  sed -i '/^  \/\/ Quantization$/,/^#endif/d' csrc/cpu/torch_bindings.cpp # oneDNN's operators
  sed -i 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [64]/; s/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' \
    csrc/cpu/generate_cpu_attn_dispatch.py
  python csrc/cpu/generate_cpu_attn_dispatch.py
fi

path() { python -c "import sysconfig; print(sysconfig.get_path('$1'))"; }
# Its kernels for AMX are not built, so it must not choose them.
sed -i 's/torch.cpu._is_amx_tile_supported()/False/' \
  "$(path purelib)"/vllm/{model_executor/layers/utils,v1/attention/backends/cpu_attn}.py
# Each is the library that vLLM loads on such a CPU. Its own shared memory is built only where it rounds
# sums of bfloat16 as Gloo does. Elsewhere it truncates them, and so generates other tokens.
export LIBRARY=_C_AVX2 SIMD=-mavx2 MORE=
grep -qw avx512bw /proc/cpuinfo && LIBRARY=_C_AVX512
grep -qw avx512_bf16 /proc/cpuinfo &&
  LIBRARY=_C SIMD="-mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512bf16" MORE="shm cpu_wna16"
make --silent --jobs "${JOBS:-$(nproc)}" --file - SITE="$(path purelib)" HEADERS="$(path include)" <<'MAKE'
FLAGS := -std=gnu++20 -DNDEBUG -O3 -w -fPIC -fopenmp -mf16c $(SIMD) \
	-DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3 -Icsrc -I$(HEADERS) \
	-I$(SITE)/torch/include -I$(SITE)/torch/include/torch/csrc/api/include
DENSE := $(MORE) utils cpu_attn activation layernorm pos_encoding
OTHER := torch_bindings cpu_fused_moe spec_decode_utils mamba_cpu mla_decode \
	sgl-kernels/fla ../moe/dynamic_4bit_int_moe_cpu

$(SITE)/vllm/$(LIBRARY).abi3.so: $(patsubst %,csrc/cpu/%.o,$(DENSE) $(OTHER))
	$(CXX) -shared -fopenmp $^ -L$(SITE)/torch/lib -ltorch -ltorch_cpu -lc10 -o $@

# A dense model never calls these kernels, so they need only link.
$(OTHER:%=csrc/cpu/%.o): private FLAGS += -O1
%.o: %.cpp torch.h.gch
	$(CXX) $(FLAGS) -include torch.h -c $< -o $@

torch.h.gch:
	echo '#include <torch/all.h>' >torch.h
	$(CXX) $(FLAGS) -x c++-header torch.h -o $@
MAKE
