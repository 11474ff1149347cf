# Each target first sets up what it needs, in $(VENV). docs/development.md has the details.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CLANG ?= clang++
ARGS ?=

BIN := $(abspath $(VENV))/bin
# The build is tied to the environment's interpreter, so it lives there too.
BUILD := $(abspath $(VENV))/build
# Python compiles the modules that are imported, once. pip would take minutes to compile them all.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
BUILD_OPTIONS := --no-build-isolation -C build-dir=$(BUILD) -C build.targets=_core \
  -C install.components=python -C cmake.define.FOVEAL_TESTS=ON -C cmake.define.FOVEAL_PACKAGE=ON \
  -C cmake.define.FOVEAL_PRECOMPILE=OFF
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(PATH)

CPP_FOLDERS := include src python/bindings tests/cpp tests/fuzz examples/c examples/cpp
CPP_FILES := $(shell find $(CPP_FOLDERS) -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cuh')
# A folder's time changes when a file in it is added or removed.
BUILD_INPUTS := CMakeLists.txt python/foveal/__init__.py $(shell find cmake $(CPP_FOLDERS))

.PHONY: help build wheel demo bench test test-cpp test-python test-wheel test-sanitizers test-aarch64 \
        fuzz lint format clean

help:
	@echo 'make demo    run a pretrained model on every precision'
	@echo 'make bench   time foveal beside its peers'
	@echo 'make test    run the C++ and Python tests'
	@echo 'make test-sanitizers, test-aarch64 or fuzz: see docs/development.md'
	@echo 'make lint    run clang-format, clang-tidy, ruff and mypy'
	@echo 'make format  rewrite the sources in the house style'
	@echo 'make build   only install foveal, editable, into $(VENV)'
	@echo 'make clean   delete the compiled files; the packages stay'

build: $(BUILD)/installed

demo bench: build
	$(BIN)/foveal $@ $(ARGS)

test: test-cpp test-python test-wheel

test-cpp: build
	$(BIN)/cmake --build $(BUILD) --parallel $(JOBS)
	$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure

test-python: build $(VENV)/test.group
	$(BIN)/python -m pytest --numprocesses $(JOBS) --maxprocesses 8 $(ARGS)

# Compiles foveal without its dependencies, and unpacks it beside the build.
wheel: $(VENV)/build.group
	rm -rf $(BUILD)-wheel
	$(INSTALL) --no-deps --target $(BUILD)-wheel . $(BUILD_OPTIONS)

# With no programs on the path, and with -S, which hides the editable install.
test-wheel: build wheel
	PATH= PYTHONPATH=$(BUILD)-wheel:$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])') \
	  $(BIN)/python -S tests/installed_wheel.py $(BUILD)-wheel

# $(call cmake_build,folder,options,targets) builds the C++ side alone.
define cmake_build
$(BIN)/cmake -S . -B $(BUILD)-$(1) -G Ninja --log-level WARNING -DFOVEAL_TESTS=ON \
  -DCMAKE_BUILD_TYPE=None -DPython_EXECUTABLE=$(BIN)/python \
  -DFOVEAL_TEST_KERNELS=$(BUILD)/tests/cpp/kernels $(2)
$(BIN)/cmake --build $(BUILD)-$(1) --parallel $(JOBS) $(if $(3),--target $(3))
endef
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
PORTABLE := -DFOVEAL_COMPILER_HAS_AVX2=OFF -DFOVEAL_COMPILER_HAS_AVX512=OFF

test-sanitizers: build
	$(call cmake_build,address,-DCMAKE_CXX_FLAGS='$(SANITIZE)',foveal_tests)
	$(BUILD)-address/tests/cpp/foveal_tests --gtest_brief=1
	$(call cmake_build,thread,-DCMAKE_CXX_FLAGS=-fsanitize=thread $(PORTABLE),foveal_threads_tests)
	$(BUILD)-thread/tests/cpp/foveal_threads_tests --gtest_brief=1

test-aarch64: $(VENV)/build.group
	$(call cmake_build,aarch64,--toolchain cmake/aarch64.cmake -DCMAKE_CXX_FLAGS=-O2 \
	  -DFOVEAL_GTEST_SOURCE=/usr/src/googletest,foveal_tests)
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)-aarch64/tests/cpp/foveal_tests --gtest_brief=1

fuzz: $(VENV)/build.group
	$(call cmake_build,fuzz,-DCMAKE_CXX_COMPILER=$(CLANG) \
	  -DCMAKE_CXX_FLAGS='-O1 -g1 $(SANITIZE) -fsanitize=fuzzer-no-link',problem_fuzzer kernel_file_fuzzer)
	for name in problem kernel_file; do \
	  mkdir -p $(BUILD)-fuzz/$$name && $(BUILD)-fuzz/tests/fuzz/$${name}_fuzzer $(BUILD)-fuzz/$$name \
	    -artifact_prefix=$(BUILD)-fuzz/ -max_len=200 -timeout=10 -max_total_time=300 $(ARGS) || exit; \
	done

# clang-tidy takes the files that the build compiles: not the C++ tests if GoogleTest is missing.
lint: build $(VENV)/lint.group
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	@{ echo $(BIN)/mypy; for file in $(filter %.c %.cpp,$(CPP_FILES)); do \
	  if grep -qF "/$$file" $(BUILD)/compile_commands.json; then \
	    echo $(BIN)/clang-tidy --quiet -p $(BUILD) $$file; \
	  fi; \
	done; } | xargs -t -L 1 -P $(JOBS) env

format: $(VENV)/lint.group
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

clean:
	rm -rf $(BUILD) $(BUILD)-*

$(BUILD)/installed: $(VENV)/build.group $(BUILD_INPUTS)
	@echo 'Building foveal. The first time, this also downloads PyTorch.'
	$(INSTALL) --editable '.[bench,demo]' $(BUILD_OPTIONS)
	@touch $@

$(VENV)/%.group: pyproject.toml $(VENV)/created
	$(INSTALL) --group $*
	@touch $@

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	  { echo 'foveal needs Python 3.10 or newer. Name one with PYTHON=.' >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	@touch $@
