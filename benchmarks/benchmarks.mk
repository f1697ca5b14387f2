# The benchmarks that need Intel MPI and MPICH, and those for tuning. The Makefile includes this file.

.PHONY: bench-targets bench-everyday bench-merge bench-algorithms bench-compare

# Intel builds its MPI only for x86-64.
OTHER_MPIS := $(PEERS)-mpich/.mpi $(if $(filter x86_64,$(shell uname -m)),$(PEERS)-intel/.mpi)

bench bench-sweep: $(OTHER_MPIS)

bench-targets: $(PEERS)/.hcomm $(OTHER_MPIS) ## Measures every cell that has a target, and saves the run
	@$(PEERS)/bin/python -m benchmarks targets $(ARGS)

bench-everyday: $(PEERS)/.hcomm ## Times whole programs, objects and the uneven calls beside mpi4py
	@$(PEERS)/bin/python -m benchmarks everyday $(ARGS)

bench-algorithms: ## Times every algorithm and round size
bench-merge: ## Gives the worst of several saved runs
bench-compare: ## Times this checkout beside another, as in ARGS=../before
bench-algorithms bench-merge bench-compare: bench-%: $(VENV)/.hcomm
	@$(BIN)/python -m benchmarks $* $(ARGS)

# Every MPI installs an mpiexec and a libmpi, so each needs an environment of its own. These two are layered on
# $(PEERS), so that all contenders run the same Python and NumPy, and hcomm is not built again. The mpi4py in
# $(PEERS) is linked to Open MPI, so each gets the wheel, which can load any MPI.
$(PEERS)-intel/.mpi: MPI_PACKAGE := impi-rt
$(PEERS)-mpich/.mpi: MPI_PACKAGE := mpich
$(PEERS)-intel/.mpi $(PEERS)-mpich/.mpi: | $(PEERS)/bin/mpirun
	$(PEERS)/bin/python -m venv --system-site-packages --without-pip $(@D)
	$(@D)/bin/python $(INSTALL) --ignore-installed --only-binary :all: $(MPI_PACKAGE) mpi4py
	@touch $@
