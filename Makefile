# A front door to the CMake presets. Each target first installs the packages that it is missing.

PLACE ?= cpu
# A Python that has paddlepaddle 1.8.5; see docs/fluid.md.
FLUID_PYTHON ?= python3.7

BUILD_PACKAGES = g++ cmake ninja-build ccache pkg-config protobuf-compiler libprotobuf-dev \
  libgoogle-glog-dev libgflags-dev libfmt-dev libhwy-dev rapidjson-dev libzip-dev \
  libgtest-dev libgmock-dev libbenchmark-dev libopenblas-dev
RUN_PACKAGES = python3 wamerican wngerman wfrench wspanish witalian
LINT_PACKAGES = clang-format clang-tidy libomp-dev python3 python3-venv git

# ninja would start two more compilers than there are cores.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

.PHONY: all configure run test fluid-test fluid-fixtures sanitize docs bench lint clean

all: configure
	cmake --build --preset release

configure:
	@cmake/install-packages $(BUILD_PACKAGES)
	cmake --preset release --log-level=WARNING

run: configure
	@cmake/install-packages $(RUN_PACKAGES)
	cmake --build --preset release --target run_program
	python3 examples/word_language/run.py --place=$(PLACE)

test: all
	ctest --preset release

fluid-test: configure
	cmake --build --preset release --target run_program
	$(FLUID_PYTHON) -B tests/fluid/run.py --place=$(PLACE)

# Fluid lists some variables in the order of a hash set.
fluid-fixtures:
	PYTHONHASHSEED=0 $(FLUID_PYTHON) -B tests/fluid/fixtures.py

sanitize:
	@cmake/install-packages $(BUILD_PACKAGES)
	cmake --preset sanitize --log-level=WARNING
	cmake --build --preset sanitize --target lodflow_tests
	ctest --preset sanitize

docs: all
	build/bin/inspect_program --operators --output=docs/operators.md
	python3 benchmarks/chart.py

bench: all
	build/bin/bench_core

lint: all
	@cmake/install-packages $(LINT_PACKAGES)
	.ci/lint

clean:
	rm -rf build build-sanitize
