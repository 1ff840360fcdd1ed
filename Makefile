# Each target does its own set-up. It needs Python 3.10+ and a C++20 compiler.

PYTHON ?= python3
VENV ?= .venv
# Extra arguments, as in: make test ARGS='-k shm'
ARGS ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
TOOLS := $(VENV)/.tools-installed
PACKAGE := $(VENV)/.package-installed
# With the folders, whose times change when a file is removed.
NATIVE := CMakeLists.txt $(shell find backends/commbackend_shm/csrc 2>/dev/null)

.PHONY: help install demo test lint compare

help:
	@echo "make demo      time shm beside Gloo"
	@echo "make test      run the tests"
	@echo "make lint      check formatting, style and types"
	@echo "make compare   time shm beside Gloo, DeepSpeed and three MPIs"
	@echo "make install   only set up $(VENV)"

install: $(PACKAGE)

demo: $(PACKAGE)
	$(BIN)/commbackend bench shm gloo $(ARGS)

test: $(PACKAGE)
	$(BIN)/python -m pytest $(ARGS)

lint: $(PACKAGE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	git ls-files -z '*.cpp' '*.cc' '*.hpp' '*.h' | xargs -0r $(BIN)/clang-format --dry-run --Werror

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

$(PACKAGE): $(TOOLS) pyproject.toml $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) install --no-build-isolation --editable .
	touch $@
