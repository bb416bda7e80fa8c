# A front door to the CMake presets. Each target first installs the packages that it is missing.

PLACE ?= cpu
PYTHON ?= python3
# A Python that has paddlepaddle 1.8.5; see docs/fluid.md.
FLUID_PYTHON ?= python3.7
# One that has paddlepaddle 2.6.
PADDLE2_PYTHON ?= python3
# For manylinux-wheels. The wheel of 3.12 serves later versions too.
PYTHONS ?= 3.10 3.11 3.12
FUZZ ?= runs programs tensors feeds onnx
MINUTES ?= 20

BUILD_PACKAGES = g++ cmake ninja-build ccache pkg-config protobuf-compiler libprotobuf-dev \
  libgoogle-glog-dev libgflags-dev libfmt-dev libhwy-dev rapidjson-dev libzip-dev
TEST_PACKAGES = libgtest-dev libgmock-dev libbenchmark-dev libopenblas-dev
RUN_PACKAGES = python3 wamerican wngerman wfrench wspanish witalian
MPI_PACKAGES = libopenmpi-dev openmpi-bin
PYTHON_PACKAGES = python3 python3-dev python3-venv git espeak-ng
SANITIZE_PACKAGES = clang libclang-rt-dev llvm
LINT_PACKAGES = clang-format clang-tidy-22

# ninja would start two more compilers than there are cores.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
export CTEST_PARALLEL_LEVEL ?= $(shell nproc)

.NOTPARALLEL:
.PHONY: all packages all-packages configure run_program venv python wheel manylinux-wheels run \
  run-c test fluid-test fluid-fixtures paddle2-test sanitize sanitize-threads fuzz docs bench lint \
  clean

all: configure
	cmake --build --preset release

packages:
	@cmake/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(PYTHON_PACKAGES) $(MPI_PACKAGES)

all-packages: packages
	@cmake/install-packages $(RUN_PACKAGES) $(SANITIZE_PACKAGES) $(LINT_PACKAGES)

configure:
	@cmake/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	cmake --preset release --log-level=WARNING -DLODFLOW_TESTS=ON

# Only what run_program needs on PLACE.
run_program:
	@cmake/install-packages $(BUILD_PACKAGES)
	test -f build/build.ninja || cmake --preset release --log-level=WARNING -DLODFLOW_TESTS=OFF
	cmake --build --preset release --target run_program $(if $(filter cpu,$(PLACE)),,lodflow_backends)

venv: packages
	@test -x build/venv/bin/pip || $(PYTHON) -m venv build/venv
	build/venv/bin/pip install --quiet --disable-pip-version-check -r python/requirements.txt

python: venv
	cmake --preset release --log-level=WARNING -DLODFLOW_TESTS=ON -DLODFLOW_PYTHON=ON \
	  -DPython_EXECUTABLE="$(CURDIR)/build/venv/bin/python"
	cmake --build --preset release --target python_package
	@echo "$(CURDIR)/build/python" > "$$(build/venv/bin/python -c \
	  'import site; print(site.getsitepackages()[0])')/lodflow.pth"

# CUDA's own libraries are far larger than lodflow, and stay outside. MPI must be the launcher's own.
wheel: venv
	rm -rf build/dist build/unrepaired
	build/venv/bin/pip wheel --disable-pip-version-check --no-build-isolation --no-deps \
	  --wheel-dir build/unrepaired .
	PATH="$(CURDIR)/build/venv/bin:$$PATH" auditwheel repair --wheel-dir build/dist \
	  --exclude 'libcu*' --exclude 'libnv*' --exclude 'libnccl*' --exclude 'libmpi*' \
	  build/unrepaired/*.whl
	build/venv/bin/python cmake/wheel_licenses.py build/dist/*.whl

manylinux-wheels:
	cmake/manylinux/wheels $(PYTHONS)

run: run_program
	@cmake/install-packages $(RUN_PACKAGES)
	python3 examples/word_language/run.py --place=$(PLACE)

# The example in C, built as a user would build it.
run-c: run_program
	cmake --build --preset release --target lodflow_c
	$(CC) -std=c99 -Wall -Wextra -pedantic examples/sensors/main.c -o build/bin/sensors \
	  $$(PKG_CONFIG_PATH=build pkg-config --cflags --libs lodflow)
	build/bin/sensors examples/sensors/model.pbtxt

test: python all
	ctest --preset release
	build/venv/bin/pytest --quiet
	.ci/lint-python

fluid-test: run_program
	$(FLUID_PYTHON) -B tests/fluid/run.py --place=$(PLACE)

# Fluid lists some variables in the order of a hash set.
fluid-fixtures:
	PYTHONHASHSEED=0 $(FLUID_PYTHON) -B tests/fluid/fixtures.py

paddle2-test: run_program
	$(PADDLE2_PYTHON) -B tests/fluid/paddle2_run.py --place=$(PLACE)

sanitize:
	@cmake/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(SANITIZE_PACKAGES)
	cmake --preset sanitize --log-level=WARNING
	cmake --build --preset sanitize
	ctest --preset sanitize

sanitize-threads:
	@cmake/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	cmake --preset sanitize-threads --log-level=WARNING
	cmake --build --preset sanitize-threads
	ctest --preset sanitize-threads

fuzz:
	@cmake/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(SANITIZE_PACKAGES)
	cmake --preset sanitize --log-level=WARNING
	cmake --build --preset sanitize --target $(addprefix fuzz_,$(FUZZ))
	for target in $(FUZZ); do tests/fuzz/run $$target $(MINUTES) || exit; done

docs: python all
	build/bin/inspect_program --operators --output=docs/operators.md
	build/venv/bin/python -B python/tests/onnx_backend.py docs/onnx_operators.md
	python3 benchmarks/chart.py

bench: all
	build/bin/bench_core

lint: python all
	@cmake/install-packages $(LINT_PACKAGES)
	.ci/lint

clean:
	rm -rf build build-*/
