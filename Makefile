PYTHON ?= python3
VENV ?= .venv
# An environment with the libraries that the benchmarks compare against, and the launchers that the tests run.
PEERS ?= .peers
# Passed on to pytest or to a benchmark, as in: make bench ARGS="--path shm --size 1M"
ARGS ?=

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-compose test-torch-suite chaos fuzz lint proto
.PHONY: bench bench-faults bench-join bench-memory bench-containers bench-hosts bench-tables bench-ddp bench-extras
.PHONY: bench-recovery bench-sweep bench-overlap bench-rendezvous bench-floors

demo: $(VENV)/.hcomm
	$(BIN)/hcomm run -n 4 examples/all_reduce.py

# Most tests spend much of their time waiting, so three run at once. ARGS="-n 0" runs one at a time.
test: $(VENV)/.hcomm-dev
	$(BIN)/python -m pytest -n 3 --dist loadgroup $(ARGS)

test-compose: $(VENV)/.hcomm-dev
	$(BIN)/python -m pytest tests/integration $(ARGS)

# It needs root. ARGS="--seconds 60" shortens it from 30 minutes.
chaos: $(VENV)/.hcomm
	$(BIN)/python -m chaos $(ARGS)

fuzz: $(VENV)/.hcomm
	$(BIN)/python $(INSTALL) atheris
	$(BIN)/python -m fuzz $(ARGS)

lint: $(VENV)/.hcomm-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

proto: $(VENV)/.hcomm-dev
	$(BIN)/python -m grpc_tools.protoc -I proto --python_out=proto --pyi_out=proto --grpc_python_out=proto \
		proto/hcomm_proto/v1/*.proto

bench: $(PEERS)/.hcomm
	@$(PEERS)/bin/python -m benchmarks speed $(ARGS)

bench-sweep: $(PEERS)/.hcomm
	@$(PEERS)/bin/python $(INSTALL) matplotlib
	@$(PEERS)/bin/python -m benchmarks sweep $(ARGS)

test-torch-suite: $(PEERS)/.hcomm
	$(PEERS)/bin/python tests/torch_suite.py $(ARGS)

bench-ddp bench-faults bench-hosts bench-recovery: bench-%: $(PEERS)/.hcomm
	@$(PEERS)/bin/python -m benchmarks $* $(ARGS)

bench-extras bench-floors bench-join bench-memory bench-overlap bench-rendezvous bench-tables: bench-%: $(VENV)/.hcomm-dev
	@$(BIN)/python -m benchmarks $* $(ARGS)

bench-containers: $(VENV)/.hcomm-dev
	@$(BIN)/python -m benchmarks.containers $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.hcomm: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(INSTALL) -e .
	@touch $@

$(VENV)/.hcomm-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.hcomm

$(PEERS)/bin/mpirun:
	micromamba create -y -p $(abspath $(PEERS)) -c conda-forge python=3.11 pip pytorch-cpu openmpi mpi4py

$(PEERS)/.hcomm: pyproject.toml | $(PEERS)/bin/mpirun
	$(PEERS)/bin/python $(INSTALL) -e . expecttest
	@touch $@
