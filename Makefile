PYTHON ?= python3
VENV ?= .venv
# An environment with the libraries that the benchmarks compare against, and the launchers that the tests run.
PEERS ?= .peers
# It has torch 2.13, the oldest that hcomm takes. These have the newest from conda-forge, and from PyPI.
NEWEST ?= .peers-newest
PYPI ?= .peers-pypi
# These have the lowest version of each dependency on the oldest Python, and the newest of each on the newest Python.
LOWEST_SET ?= build/lowest-set
NEWEST_SET ?= build/newest-set
# Passed on to pytest or to a benchmark, as in: make bench ARGS="--path shm --size 1M"
ARGS ?=

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
UV := $(BIN)/uv --quiet
OLDEST_PYTHON := 3.11

PACKAGES := proto/hcomm_proto hcomm_service client/hcomm
PYX := $(shell find $(PACKAGES) -name '*.pyx')
CYTHON_SHARED := $(shell find $(PACKAGES) -name '*.pxd' -o -name '*.pxi')
HEADERS := $(shell find $(PACKAGES) -name '*.h')
C_FILES := $(HEADERS) $(shell find tests benchmarks -name '*.[ch]' 2>/dev/null)
COMPILED_MODULES := $(subst /,.,$(patsubst proto/%,%,$(patsubst client/%,%,$(PYX:.pyx=))))

.DEFAULT_GOAL := demo
.PHONY: help demo docs test test-quick test-compose test-torch-suite simulate chaos fuzz proto wheel always
.PHONY: lint lint-python lint-cython lint-c lint-stubs instrumented instrumented-modules sanitize sanitize-short
.PHONY: bench bench-faults bench-join bench-memory bench-containers bench-hosts bench-tables bench-ddp bench-extras
.PHONY: bench-recovery bench-sweep bench-overlap bench-rendezvous bench-floors

help: ## Lists these targets
	@awk -F ':.*## ' '/^[a-z].*:.*## / { printf "%-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(VENV)/.hcomm ## Installs hcomm in .venv, and all-reduces on four ranks
	$(BIN)/hcomm run -n 4 examples/all_reduce.py

# Most tests spend much of their time waiting, so three run at once. ARGS="-n 0" runs one at a time.
test: $(VENV)/.hcomm-dev ## Runs every test
	$(BIN)/python -m pytest -n 3 --dist loadgroup $(ARGS)

EVERY_OPERATION := tests/api/test_collectives.py::test_every_operation_is_right_over_the_link_asked_for
QUICK_TESTS := tests/project/test_layering.py tests/project/test_public_names.py tests/unit/test_links.py \
	tests/api/test_bad_input.py '$(EVERY_OPERATION)[2-shm-embedded]' '$(EVERY_OPERATION)[3-tcp-remote]' \
	'$(EVERY_OPERATION)[2-shm-unix]'

test-quick: $(VENV)/.hcomm-dev ## Runs a sample of the tests, in under a minute
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(QUICK_TESTS) $(ARGS)

docs: $(VENV)/.hcomm-dev-installed ## Builds the manual in build/site, and fails on any warning
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --site-dir build/site

test-compose: $(VENV)/.hcomm-dev ## Runs only the tests in containers
	$(BIN)/python -m pytest tests/integration $(ARGS)

# It runs 100,000 seeds on one core. ARGS="--first 50000 --seeds 50000" runs a part of them.
simulate: $(VENV)/.hcomm ## Runs liveness and reconfiguration on a simulated network
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m simulation $(ARGS)

# It needs root. ARGS="--seconds 60" shortens it from 30 minutes, and ARGS="--help" lists the other options.
chaos: $(VENV)/.hcomm ## Strikes a running job with faults and harmless events; needs root
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m chaos $(ARGS)

# The compiled modules tell the fuzzer what they have covered, and run under the sanitizers. Atheris brings a library
# that holds the runtimes of both. ARGS="scribbles --seconds 60" runs one target for longer.
fuzz: INSTRUMENTED = build/fuzz
fuzz: INSTRUMENT_FLAGS = -O0 $(SANITIZERS) -fsanitize=fuzzer-no-link
fuzz: $(VENV)/.hcomm-dev-installed ## Fuzzes the parsers and shared memory; needs clang
	$(BIN)/python $(INSTALL) atheris
	$(MAKE) instrumented INSTRUMENTED=$(INSTRUMENTED) INSTRUMENT_FLAGS='$(INSTRUMENT_FLAGS)'
	$(USE_INSTRUMENTED) LD_PRELOAD="$$($(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
		PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
		$(BIN)/python -m fuzz $(ARGS)

# A copy of the packages whose modules are built with other flags. The usual build is not touched. A rule that needs
# other flags sets INSTRUMENTED and INSTRUMENT_FLAGS for itself, and runs its Python under $(USE_INSTRUMENTED).
# It needs clang and its runtime libraries: gcc's UBSan cannot report to a file beside ASan, and gcc has no libFuzzer.
CLANG ?= clang
INSTRUMENTED ?= build/sanitize
# Python's own flags make signed overflow wrap, which would hide it from UBSan.
# With vectorcall constructors, Cython's own code adds 0 to a null pointer, which UBSan reports.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -DCYTHON_VECTORCALL_TPNEW=0
# With the sanitizers, -O1 takes up to five times as long to compile.
INSTRUMENT_FLAGS ?= -O0 $(SANITIZERS)
# Without PYTHONSAFEPATH, `python -m` and `python -c` would find hcomm_service in the current directory first.
USE_INSTRUMENTED = PYTHONSAFEPATH=1 PYTHONPATH=$(abspath $(INSTRUMENTED))/lib:$(CURDIR):$(CURDIR)/tests
ASAN_RUNTIME = $(shell $(CLANG) -print-file-name=libclang_rt.asan-$(shell uname -m).so 2>/dev/null)

instrumented: instrumented-modules
	@find $(INSTRUMENTED)/lib -type f ! -name '*.so' -delete
	$(BIN)/python setup.py --quiet build_py --build-lib $(INSTRUMENTED)/lib

instrumented-modules: $(VENV)/.hcomm-dev-installed
	@test -f "$(ASAN_RUNTIME)" || { echo "This needs clang. On Debian: apt-get install clang libclang-rt-dev" >&2; exit 1; }
	@echo '$(CLANG) $(INSTRUMENT_FLAGS)' | cmp --silent - $(INSTRUMENTED)/flags || rm -rf $(INSTRUMENTED)/lib
	@mkdir -p $(INSTRUMENTED)/lib && echo '$(CLANG) $(INSTRUMENT_FLAGS)' > $(INSTRUMENTED)/flags
	CC=$(CLANG) HCOMM_CFLAGS='-gline-tables-only -fno-omit-frame-pointer -UNDEBUG $(INSTRUMENT_FLAGS)' \
		$(BIN)/python setup.py --quiet build_ext --build-temp $(INSTRUMENTED)/temp --build-lib $(INSTRUMENTED)/lib

UNIT_TESTS_OF_COMPILED_CODE := $(addprefix tests/unit/test_,kernels.py links.py parsers.py)
SANITIZED_TESTS ?= $(UNIT_TESTS_OF_COMPILED_CODE) \
	$(addprefix tests/engine/test_,scribbling.py bad_clients.py transfers.py transfer_shortcuts.py shortcuts.py) \
	$(addprefix tests/api/test_,collectives.py reductions.py point_to_point.py one_sided.py)
REPORTS = $(abspath $(INSTRUMENTED))/reports

# Every process writes its reports to a file, since a test may expect a rank to die or may not look at how it ended.
# Python does not free everything at exit, so leaks are not reported. PYTHONMALLOC lets ASan see small objects too.
sanitize: instrumented ## Runs the data path's tests under AddressSanitizer and UBSan; needs clang
	@rm -rf $(REPORTS) && mkdir $(REPORTS)
	$(USE_INSTRUMENTED) LD_PRELOAD=$(ASAN_RUNTIME) PYTHONMALLOC=malloc PYTHONDONTWRITEBYTECODE= \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:log_path=$(REPORTS)/report \
		UBSAN_OPTIONS=print_stacktrace=1:log_path=$(REPORTS)/report \
		$(BIN)/python -m pytest -n 2 --dist loadgroup $(SANITIZED_TESTS) $(ARGS); \
	status=$$?; \
	if grep --recursive '' --no-filename $(REPORTS); then echo "The sanitizers' reports are in $(REPORTS)"; exit 1; fi; \
	exit $$status

sanitize-short: SANITIZED_TESTS = $(UNIT_TESTS_OF_COMPILED_CODE) tests/engine/test_bad_clients.py
sanitize-short: sanitize ## The part of that which CI runs

lint: lint-python lint-cython lint-c lint-stubs ## Checks the Python, the Cython, the C and the .pyi files

lint-python: $(VENV)/.hcomm-dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-cython: $(VENV)/.hcomm-dev-installed
	$(BIN)/python setup.py --quiet lint_cython
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(PYX) $(CYTHON_SHARED)

# Each header is compiled by itself, so it must include all that it uses. The exception is a template, whose comment
# says "Included once for each": it is checked as part of the headers that include it.
WHOLE_HEADERS = $(shell grep --files-without-match 'Included once for each' $(HEADERS) /dev/null | grep '\.h$$')
X86_HEADERS = $(foreach header,$(WHOLE_HEADERS),$(if $(filter neon%,$(notdir $(header))),,$(header)))
ARM_HEADERS = $(foreach header,$(WHOLE_HEADERS),$(if $(filter avx%,$(notdir $(header))),,$(header)))
PYTHON_INCLUDES = $(shell $(BIN)/python -c "import numpy, sysconfig; print(sysconfig.get_path('include'), numpy.get_include())")
# With no caller in sight, a header's functions and tables all look unused.
C_LINT_FLAGS = -O2 -Wall -Wextra -Werror -Wno-unused-function -Wno-unused-const-variable -D_GNU_SOURCE \
	-Iproto -I. -Iclient $(addprefix -isystem ,$(PYTHON_INCLUDES))
compile_each = printf '%s\n' $(2) | xargs -I HEADER $(1) $(C_LINT_FLAGS) -include HEADER -c -x c /dev/null -o /dev/null

# It needs gcc for both architectures. On x86-64 Debian: apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross
lint-c: $(VENV)/.hcomm-dev-installed
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(call compile_each,x86_64-linux-gnu-gcc,$(X86_HEADERS))
	$(call compile_each,aarch64-linux-gnu-gcc,$(ARM_HEADERS))

lint-stubs: $(VENV)/.hcomm-dev
	MYPYPATH=proto:client $(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml $(COMPILED_MODULES)

# The wheel is built from the sdist, so nothing left over in the checkout gets into it. CFLAGS and LDSHARED replace the
# flags that this Python was built with, which may name its own CPU and its own folders.
wheel: $(VENV)/.hcomm-dev-installed ## Puts a manylinux wheel and an sdist in dist/
	rm -rf build/wheel
	CFLAGS='-DNDEBUG -fwrapv $(if $(filter x86_64,$(shell uname -m)),-march=x86-64)' LDSHARED='$(CC) -shared' \
		$(BIN)/python -m build --no-isolation --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

# Stubs run on no grpcio or protobuf older than their generator, so it is an old one, in an environment of its own.
# From 1.66, its stubs would also warn under protobuf 6.30 and 6.31.
GENERATOR_VERSION := 1.64.3
GENERATOR := $(VENV)/grpcio-tools-$(GENERATOR_VERSION)
STUBS_ROOT ?= proto

proto: $(GENERATOR)/.installed ## Remakes the gRPC stubs
	$(GENERATOR)/bin/python -m grpc_tools.protoc -I proto \
		$(foreach kind,python pyi grpc_python,--$(kind)_out=$(STUBS_ROOT)) proto/hcomm_proto/v1/*.proto

$(GENERATOR)/.installed: | $(BIN)/uv
	$(UV) venv --clear --python $(OLDEST_PYTHON) $(@D)
	$(UV) pip install --python $(@D) --no-deps grpcio-tools==$(GENERATOR_VERSION)
	@touch $@

bench: $(PEERS)/.hcomm ## Times hcomm beside Gloo and three MPIs; needs micromamba
	@$(PEERS)/bin/python -m benchmarks speed $(ARGS)

bench-sweep: $(PEERS)/.hcomm ## Times every size, and can draw the manual's plot
	@$(PEERS)/bin/python $(INSTALL) matplotlib
	@$(PEERS)/bin/python -m benchmarks sweep $(ARGS)

test-torch-suite: $(PEERS)/.hcomm ## Runs torch's own distributed tests on hcomm
	$(PEERS)/bin/python tests/torch_backend/suite.py $(ARGS)

bench-ddp: ## Times a DistributedDataParallel step
bench-faults: ## Times how soon each kind of fault is named; needs root
bench-hosts: ## Times all-reduces over a long link, with TLS, and at 1 Gbit/s; needs root
bench-recovery: ## Times shrink after a kill, and the next training step
bench-ddp bench-faults bench-hosts bench-recovery: bench-%: $(PEERS)/.hcomm
	@$(PEERS)/bin/python -m benchmarks $* $(ARGS)

bench-extras: ## Times plans and one-sided access
bench-floors: ## Times the bare loops that bound our figures
bench-join: ## Times joining
bench-memory: ## Measures the memory that a large call adds
bench-overlap: ## Measures how much of a queued call is hidden behind Python
bench-rendezvous: ## Times a rendezvous of up to 1,024 members
bench-tables: ## Times the loading of large rank tables
bench-extras bench-floors bench-join bench-memory bench-overlap bench-rendezvous bench-tables: bench-%: $(VENV)/.hcomm-dev
	@$(BIN)/python -m benchmarks $* $(ARGS)

bench-containers: $(VENV)/.hcomm-dev ## Measures the image, and all-reduce between containers
	@$(BIN)/python -m benchmarks.containers $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/python $(INSTALL) uv

# A rule that runs hcomm depends on one of these. They install it, and rebuild the modules whose sources have changed.
# The modules lie in the checkout, so environments with the same version of Python share them.
ENVIRONMENTS := $(VENV) $(PEERS) $(NEWEST) $(PYPI) $(LOWEST_SET) $(NEWEST_SET)
$(VENV)/.hcomm-dev $(addsuffix /.hcomm,$(ENVIRONMENTS)): %: %-installed always
	@$(@D)/bin/python setup.py --quiet build_ext --inplace

$(VENV)/.hcomm-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(INSTALL) -e '.[compile]'
	@touch $@

$(VENV)/.hcomm-dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.hcomm-installed

$(PEERS)/bin/mpirun:
	micromamba create -y -p $(abspath $(PEERS)) -c conda-forge python=3.11 pip pytorch-cpu=2.13 openmpi mpi4py

$(PEERS)/.hcomm-installed: ARRAY_LIBRARIES = pandas pyarrow
$(PEERS)/.hcomm-installed: | $(PEERS)/bin/mpirun
$(NEWEST)/.hcomm-installed: | $(NEWEST)/bin/torchrun
$(PYPI)/.hcomm-installed: | $(PYPI)/bin/pip
$(addsuffix /.hcomm-installed,$(PEERS) $(NEWEST) $(PYPI)): pyproject.toml
	$(@D)/bin/python $(INSTALL) -e '.[compile,torch]' expecttest $(ARRAY_LIBRARIES)
	@touch $@

$(NEWEST)/bin/torchrun:
	micromamba create -y -p $(abspath $(NEWEST)) -c conda-forge pip 'pytorch-cpu>=2.14'

$(PYPI)/bin/pip:
	$(PYTHON) -m venv $(PYPI)

# It installs only the dependencies, since installing hcomm rewrites metadata that a running test may be reading.
newest-modules: | $(NEWEST)/bin/torchrun $(BIN)/uv
	$(UV) pip install --python $(NEWEST) --requirements pyproject.toml --extra compile
	$(NEWEST)/bin/python setup.py --quiet build_ext --inplace

.PHONY: newest-modules test-torch-newest test-torch-pypi
test-torch-newest: $(NEWEST)/.hcomm ## Runs the torch backend's tests on conda-forge's newest torch
test-torch-pypi: $(PYPI)/.hcomm ## The same on PyPI's newest torch, which takes 6 GB
test-torch-newest: TORCH = $(NEWEST)
test-torch-pypi: TORCH = $(PYPI)
test-torch-newest test-torch-pypi: $(VENV)/.hcomm-dev
	PEERS=$(TORCH) $(BIN)/python -m pytest -n 2 tests/torch_backend $(ARGS)

# Every link and hosting, TLS, a kill, a pause, a reset, the commands, and what rests on one dependency's behaviour.
SET_TESTS ?= @tests/project/dependency_sample.txt

.PHONY: test-lowest test-newest
test-lowest: $(LOWEST_SET)/.hcomm ## Runs a sample of the tests on Python 3.11, with each dependency at its lower bound
test-newest: $(NEWEST_SET)/.hcomm ## The same on conda-forge's newest Python, with the newest of each; needs micromamba
test-lowest test-newest:
	$(<D)/bin/python -m pytest -n 2 --dist loadgroup $(SET_TESTS) $(ARGS)

TEST_TOOLS := hypothesis ipykernel pytest pytest-asyncio pytest-timeout pytest-xdist pyyaml trustme

$(LOWEST_SET)/.hcomm-installed: pyproject.toml | $(BIN)/uv
	$(UV) venv --clear --python $(OLDEST_PYTHON) $(@D)
	$(UV) pip compile --python $(@D) --resolution lowest-direct --no-deps --output-file $(@D)/pins.txt pyproject.toml
	$(UV) pip install --python $(@D) --constraints $(@D)/pins.txt -e '.[compile]' $(TEST_TOOLS)
	@touch $@

$(NEWEST_SET)/bin/python:
	micromamba create -y -p $(abspath $(NEWEST_SET)) -c conda-forge python

$(NEWEST_SET)/.hcomm-installed: pyproject.toml | $(BIN)/uv $(NEWEST_SET)/bin/python
	$(UV) pip install --python $(@D) --upgrade -e '.[compile]' $(TEST_TOOLS)
	@touch $@

# The frameworks that are too heavy for CI have an environment of their own. With Python 3.11, it shares the modules that
# were compiled for $(PEERS).
FRAMEWORKS ?= .peers-frameworks
.PHONY: test-frameworks

test-frameworks: $(VENV)/.hcomm-dev $(FRAMEWORKS)/.hcomm-installed ## Runs Lightning, Accelerate, transformers and Ray; needs root
	$(FRAMEWORKS)/bin/python setup.py --quiet build_ext --inplace
	CI=true PEERS=$(FRAMEWORKS) $(BIN)/python -m pytest tests/torch_backend/heavy_frameworks.py $(ARGS)

$(FRAMEWORKS)/bin/torchrun:
	micromamba create -y -p $(abspath $(FRAMEWORKS)) -c conda-forge python=3.11 pip pytorch-cpu

$(FRAMEWORKS)/.hcomm-installed: pyproject.toml | $(FRAMEWORKS)/bin/torchrun
	$(FRAMEWORKS)/bin/python $(INSTALL) -e '.[compile]' lightning accelerate transformers 'ray[train]'
	@touch $@

include $(wildcard benchmarks/*.mk)
