# `make demo` and `make test` set up all that they need, and rebuild only what changed.
#
#   PYTHON=python3.12   the interpreter that .venv is made from (3.11 or later)
#   VENV=0              use $(PYTHON) and its packages as they are: no .venv, no install, no build
#   ARGS="..."          passed on to the demo, to pytest or to the benchmark
PYTHON ?= python3
VENV ?= 1
CLANG ?= clang++
GTEST_SOURCE ?= /usr/src/googletest

CXX_FILES := $(shell find include src bindings tests examples -name '*.[ch]' -o -name '*.cpp' \
                    -o -name '*.cu*')
BUILD_FILES := $(filter-out tests/% examples/%,$(CXX_FILES)) $(wildcard cmake/*) CMakeLists.txt \
               $(wildcard bindings/*/CMakeLists.txt bindings/*/exports.map) pyproject.toml
# A new module has to be entered in the editable install.
MODULES := $(shell find python -name '*.py')

# Development builds are for this machine's GPUs, or for 9.0 if it has none.
GPUS = $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9.]+$$'))
ARCHITECTURES = $(or $(TORCH_CUDA_ARCH_LIST),$(GPUS),9.0)
SETTINGS = $(ARCHITECTURES) $(WARPGATHER_CUDA) $(WARPGATHER_WERROR) $(shell command -v nvcc) $(MODULES)

ifeq ($(VENV),0)
  RUN := $(PYTHON)
else
  RUN := .venv/bin/python
  TOOLS := .venv/requirements.stamp
  PACKAGE := .venv/warpgather.stamp
  INTEGRATIONS := .venv/integrations.stamp
  export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

.PHONY: demo test test-integrations build docs lint format sanitize sanitize-gpu check-oldest-gpu bench \
        sanitize-gpu-coverage wheel-as-gpu check-package check-fetch check-arm fuzz clean FORCE

demo: $(PACKAGE)
	$(RUN) examples/detect.py $(ARGS)

test: $(PACKAGE)
	$(RUN) -m pytest $(ARGS)

test-integrations: $(PACKAGE) $(INTEGRATIONS)
	PYTHONPATH="$(CURDIR)/.venv/integrations$${PYTHONPATH:+:$$PYTHONPATH}" \
	  $(RUN) -m pytest tests/patching/integrations $(ARGS)

build: $(PACKAGE)

bench: $(PACKAGE)
	$(RUN) -m benchmarks $(ARGS)

# The manual, into build/site. A broken link or anchor fails it. It needs no build of the package.
docs: $(TOOLS)
	$(RUN) -m mkdocs build --strict

.venv/requirements.stamp: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("The pinned tools need \
	Python 3.11 or later, but $(PYTHON) is " + sys.version.split()[0] + ". Try PYTHON=python3.12")'
	test -x $(RUN) || $(PYTHON) -m venv .venv
	$(RUN) -m pip install --requirement $<
	touch $@

# Apart from the rest, since transformers and others change their ways when they find these.
.venv/integrations.stamp: requirements-integrations.txt $(TOOLS)
	rm -rf .venv/integrations
	$(RUN) -m pip install --no-deps --target .venv/integrations --requirement $<
	touch $@

build/settings: FORCE
	@mkdir -p build
	@echo '$(SETTINGS)' | cmp -s - $@ || echo '$(SETTINGS)' > $@

.venv/warpgather.stamp: $(TOOLS) $(BUILD_FILES) build/settings
	TORCH_CUDA_ARCH_LIST='$(ARCHITECTURES)' $(RUN) -m pip install --verbose --no-deps \
	  --no-build-isolation --editable . --config-settings build-dir=build/dev
	touch $@

lint: $(PACKAGE)
	ruff check
	ruff format --check
	$(RUN) -m mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake -S . -B build/tidy -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DWARPGATHER_TORCH=ON \
	  -DWARPGATHER_ONNXRUNTIME=AUTO \
	  -DWARPGATHER_TESTS=ON -DPython_EXECUTABLE="$$($(RUN) -c 'import sys; print(sys.executable)')"
	$(RUN) -c '$(ONE_COMMAND_EACH)' build/tidy | \
	  xargs -d '\n' -n 1 -P "$$(nproc)" clang-tidy -p build/tidy/once --quiet

# A kernel is compiled for each instruction set. The last one has the most code.
ONE_COMMAND_EACH = import json, pathlib, sys; folder = pathlib.Path(sys.argv[1]); \
  name = "compile_commands.json"; commands = json.loads((folder / name).read_text()); \
  last = {one["file"]: one for one in commands if one["file"].endswith(".cpp")}; \
  (folder / "once").mkdir(exist_ok=True); \
  (folder / "once" / name).write_text(json.dumps([*last.values()])); print(*last, sep="\n")

format: $(TOOLS)
	ruff format
	ruff check --fix
	clang-format -i $(CXX_FILES)

# The core alone, under AddressSanitizer and UBSan. Needs GoogleTest.
sanitize: $(TOOLS)
	cmake -S . -B build/sanitize -G Ninja -DWARPGATHER_TESTS=ON -DWARPGATHER_SANITIZE=ON \
	  -DWARPGATHER_CUDA=OFF
	cmake --build build/sanitize
	ctest --test-dir build/sanitize --output-on-failure --parallel "$$(nproc)"

# The C interface under libFuzzer and both sanitizers, for ten minutes. Needs Clang and its runtime.
fuzz: $(TOOLS)
	CXX=$(CLANG) cmake -S . -B build/fuzz -G Ninja -DWARPGATHER_FUZZ=ON -DWARPGATHER_SANITIZE=ON \
	  -DWARPGATHER_CUDA=OFF
	cmake --build build/fuzz --target fuzzer
	cd build/fuzz && mkdir -p corpus && \
	  tests/native/fuzz/fuzzer corpus -max_total_time=600 -max_len=512 -len_control=0 -timeout=30 \
	  -entropic_scale_per_exec_time=1 -print_funcs=0 -print_final_stats=1 $(ARGS)

sanitize-gpu: sanitize-gpu-coverage sanitize-gpu-memcheck sanitize-gpu-racecheck \
              sanitize-gpu-initcheck

sanitize-gpu-coverage: $(PACKAGE)
	PYTHONPATH="tests/support$${PYTHONPATH:+:$$PYTHONPATH}" $(SANITIZED_TESTS) -p kernel_coverage

# The caching allocator would hide an overrun inside one of its large blocks. Races are in shared
# memory, so that check can keep it, and is faster.
sanitize-gpu-%: $(PACKAGE)
	$(if $(filter racecheck,$*),,PYTORCH_NO_CUDA_MEMORY_CACHING=1) \
	  compute-sanitizer --tool $* --error-exitcode 1 \
	  $(if $(filter initcheck,$*),,$(OUR_KERNELS)) $(SANITIZED_TESTS)

# Not for initcheck, which has to see what PyTorch's kernels write.
OUR_KERNELS = --kernel-name kns=warpgather --kernel-name kns=DeviceRadixSort
SANITIZED_TESTS = $(RUN) -m pytest --require-gpu -m 'sanitize and not unsanitized' -k cuda $(ARGS)

# For the tests: the code and the limits of another architecture, such as GPU=7.5, on one of 9.0.
wheel-as-gpu: $(TOOLS)
	tests/native/other_gpus/build.sh $(RUN) '$(GPU)'

# Compiles the fallbacks that the oldest supported GPU uses, and runs the C++ tests on that build.
check-oldest-gpu: $(TOOLS)
	TORCH_CUDA_ARCH_LIST=7.5 cmake -S . -B build/oldest -G Ninja -DWARPGATHER_CUDA=ON \
	  -DWARPGATHER_TESTS=ON -DWARPGATHER_WERROR=ON
	TORCH_CUDA_ARCH_LIST=7.5 cmake --build build/oldest
	ctest --test-dir build/oldest --output-on-failure --parallel "$$(nproc)"

# examples/native against that build, installed. FetchContent is only configured.
check-package: check-oldest-gpu
	tests/native/core/check_package.sh build/oldest cuda
	$(CONFIGURE_FETCH)

CONFIGURE_FETCH = cmake -S examples/native -B build/fetch -G Ninja -DWARPGATHER_SOURCE='$(CURDIR)' \
                  -DWARPGATHER_CUDA=OFF -DWARPGATHER_WERROR=ON -DWARPGATHER_INSTALL=ON

# Without CUDA: the example through FetchContent, and then against that build, installed.
check-fetch: $(TOOLS)
	$(CONFIGURE_FETCH)
	cmake --build build/fetch
	build/fetch/from_c
	build/fetch/from_cpp
	tests/native/core/check_package.sh build/fetch cpu

# The C++ tests for 64-bit Arm. Needs qemu-user, g++-aarch64-linux-gnu and GoogleTest's sources.
check-arm: $(TOOLS)
	cmake -S . -B build/arm -G Ninja --toolchain cmake/aarch64-linux-gnu.cmake -DWARPGATHER_CUDA=OFF \
	  -DWARPGATHER_TESTS=ON -DWARPGATHER_WERROR=ON -DWARPGATHER_GTEST_SOURCE='$(GTEST_SOURCE)'
	cmake --build build/arm
	ctest --test-dir build/arm --output-on-failure --parallel "$$(nproc)"

clean:
	rm -rf build dist out .venv/warpgather.stamp

include bindings/onnxruntime/headers.mk
include release/release.mk
include tests/old_pytorch/environments.mk
