# Each target does its own set-up. It needs Python 3.10+ and a C++20 compiler.

PYTHON ?= python3
VENV ?= .venv
# Extra arguments, as in: make test ARGS='-k shm'
ARGS ?=

# Or each of the tests' many processes would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
TOOLS := $(VENV)/.tools-installed
PACKAGE := $(VENV)/.package-installed
# With the folders, whose times change when a file is removed.
BUILT := CMakeLists.txt $(shell find backends/commbackend_shm/csrc) $(wildcard commbackend/_hook/*.py)

PYTEST := $(BIN)/python -m pytest
# Environments with another torch or an MPI. They are large, so they outlive a checkout.
ENVIRONMENTS ?= $(HOME)/.cache/commbackend-envs
install_in = tests/environments/install_project.sh $(ENVIRONMENTS)/$(1) build/wheel/*.whl
TORCH ?= 2.13.0
FAULTS ?= 1000
PARTS ?= trainers vllm sglang
# What proves the core and the bridge on an older torch, in under a minute.
CORE_TESTS := tests/ops/test_values.py tests/c10d/test_calls.py tests/c10d/test_shared_world.py
# What depends on how a release builds its groups. CI runs it on the oldest torch that it has, xla's.
GPU_TESTS := tests/backends/accelerators tests/cli/test_cli_wrap.py tests/cli/test_cli_wrap_groups.py

.PHONY: help install demo test lint compare chaos test-native test-upstream test-mpi test-hosts \
	test-xla test-ipex test-torch test-core test-slow test-packaging test-gpu test-integrations scaling \
	test-programs test-plain reference environments wheel

help:
	@echo "make demo            time shm beside Gloo, then train with DDP"
	@echo "make test            run the tests"
	@echo "make lint            check formatting, style and types"
	@echo "make compare         time shm and ucx beside Gloo, DeepSpeed and three MPIs"
	@echo "make install         only set up $(VENV)"
	@echo "docs/development.md lists the other test targets."

install: $(PACKAGE)

demo: $(PACKAGE)
	$(BIN)/commbackend bench shm gloo $(ARGS)
	$(BIN)/python examples/ddp_training.py

# Two files at a time, since the ranks of one test mostly take turns.
test: $(PACKAGE)
	$(PYTEST) --numprocesses 2 --dist loadfile $(ARGS)

test-programs test-upstream test-hosts: test-%: $(PACKAGE)
	$(PYTEST) -m "$* and not slow" $(ARGS)

test-slow: $(PACKAGE)
	$(PYTEST) -m slow $(ARGS)

# As on a torch that is newer than any tested.
test-plain: $(PACKAGE)
	COMMBACKEND_PLAIN_TORCH=1 $(PYTEST) $(CORE_TESTS) tests/runtime/test_memory_in_flight.py $(ARGS)

test-mpi: $(PACKAGE)
	VENV=$(abspath $(VENV)) tests/environments/mpi.sh .venv-mpi
	$(PYTEST) -m mpi tests/backends/mpi $(ARGS)

# Those that CI uses. Each test target also builds its own.
environments:
	tests/environments/xla.sh $(ENVIRONMENTS)/xla
	tests/environments/torch.sh $(TORCH) $(ENVIRONMENTS)/torch-$(TORCH)

# One wheel serves every torch, and takes no compiling after $(VENV)'s own build.
wheel: $(PACKAGE)
	rm -rf build/wheel
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) wheel --quiet --no-build-isolation --no-deps -w build/wheel .

test-xla test-ipex: test-%: wheel
	tests/environments/$*.sh $(ENVIRONMENTS)/$*
	$(call install_in,$*)
	$(ENVIRONMENTS)/$*/bin/python -m pytest -m $* tests/backends/$* $(ARGS)
	$(ENVIRONMENTS)/$*/bin/python -m pytest $(CORE_TESTS) $(ARGS)
	$(if $(filter xla,$*),$(ENVIRONMENTS)/$*/bin/python -m pytest -m 'not slow' $(GPU_TESTS) $(ARGS))

test-integrations: $(PARTS:%=test-integrations-%)

test-integrations-%: wheel
	tests/environments/integrations.sh $* $(ENVIRONMENTS)/$*
	$(call install_in,$*)
	$(ENVIRONMENTS)/$*/bin/python -m pytest -m integrations tests/integrations/test_$*.py $(ARGS)

test-torch: CHOSEN := -m "not (slow or upstream or mpi or hosts or xla or ipex or integrations)"
test-core: CHOSEN := -m "not slow" $(CORE_TESTS) tests/c10d/test_like_gloo.py
test-torch test-core: wheel
	tests/environments/torch.sh $(TORCH) $(ENVIRONMENTS)/torch-$(TORCH)
	$(call install_in,torch-$(TORCH))
	$(ENVIRONMENTS)/torch-$(TORCH)/bin/python -m pytest $(CHOSEN) $(ARGS)

# These two build without a network, in the environment that the machine has.
test-gpu:
	tests/environments/gpu.sh $(ARGS)

scaling:
	benchmarks/scaling.sh $(ARGS)

test-native: $(TOOLS)
	for variant in thread address aarch64; do \
		tests/native/run.sh $$variant build/native $(abspath $(BIN))/python || exit; \
	done
	tests/native/model/check.sh build/native

test-packaging: $(TOOLS)
	tests/environments/packaging.sh $(abspath $(BIN))/python

# torch warns each time that a process comes back as another rank.
chaos: $(PACKAGE)
	TORCH_CPP_LOG_LEVEL=ERROR $(BIN)/python tests/chaos/chaos.py $(FAULTS) $(ARGS)

lint: $(PACKAGE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python docs/reference.py | diff docs/reference.md - || { echo "run: make reference"; exit 1; }
	git ls-files -z '*.cpp' '*.cc' '*.hpp' '*.h' | xargs -0r $(BIN)/clang-format --dry-run --Werror

reference: $(PACKAGE)
	$(BIN)/python docs/reference.py >docs/reference.md

compare: $(PACKAGE)
	$(BIN)/python benchmarks/peers.py
	mkdir -p build
	$(BIN)/python benchmarks/compare.py --json build/compare.json --plot build/compare.png $(ARGS)

# torch comes first and alone, so that nothing else chooses another build of it.
$(TOOLS): requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) install $$(grep '^torch==' requirements-dev.txt)
	$(PIP) install -r requirements-dev.txt
	touch $@

$(PACKAGE): $(TOOLS) pyproject.toml $(BUILT)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) install --no-build-isolation --editable .
	touch $@
