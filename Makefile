# For install and uninstall. docs/packaging.md explains them.
export PREFIX ?= /usr/local
export DESTDIR ?=
export WHEELS ?=
export MODE ?=
DEPS ?= yes
PYTHON ?= /usr/bin/python3
# For the demo, the tests and the benchmarks, which do their own set-up and need root.
VENV ?= /var/cache/gpuleash/venv
JOBS ?= 8
ARGS ?=

export PYTHONDONTWRITEBYTECODE := 1
export PATH := $(PATH):/usr/sbin:/sbin
# In a PID namespace of its own, nothing that runs can signal the host's processes or outlive the target.
PRIVATE = unshare --pid --fork --kill-child --mount-proc tini -g -- env PYTHONPATH=tests:. $(VENV)/bin/python
PYTEST = $(PRIVATE) -m pytest -p no:cacheprovider
INSTALLER = $(PYTHON) packaging/install.py --prefix "$$PREFIX" --destdir "$$DESTDIR"
PROVIDE = packaging/provide --build $$(test -e /usr/bin/srun && echo libslurm-dev=/usr/include/slurm/spank.h)

.PHONY: help install uninstall reference demo test lint check mutants test-real test-gpu test-slurms test-vm vm-guest deb rpm bench

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

install: ## Install under PREFIX, or stage under DESTDIR. MODE=audit only logs. With no network, give WHEELS=DIR or DEPS=no
ifeq ($(DESTDIR)$(WHEELS)$(DEPS),yes)
	@$(PROVIDE)
endif
	@$(INSTALLER) --wheels "$$WHEELS" --deps '$(DEPS)' install $${MODE:+--mode "$$MODE"} $(ARGS)

uninstall: ## Remove what install put under PREFIX, and leave Slurm working
	@$(INSTALLER) uninstall

reference: ## Write the commands' usage and flags into docs/commands.md
	@$(PYTHON) packaging/reference.py

demo: ## Leak GPUs on a private Slurm cluster, without gpuleash and with it
	@tests/setup $(VENV) build headers lab
	@$(PRIVATE) -m lab.demo

test: ## Run lint and every test but those of test-real, test-gpu and test-vm
	@tests/setup $(VENV) build headers lab test
	@$(MAKE) --no-print-directory lint
	$(PYTEST) -n $(JOBS) --maxschedchunk 1 --ignore tests/real --ignore tests/gpu --ignore tests/vm $(ARGS)

lint: ## Run ruff and mypy, and check the layers and the complexity of kill/ and scan/
	@tests/setup $(VENV) build test
	$(VENV)/bin/ruff check --no-cache . tests/lab/programs/act tests/lab/programs/hold tests/lab/programs/stall-fs
	$(VENV)/bin/ruff format --no-cache --check .
	$(VENV)/bin/mypy --cache-dir /dev/null
	PYTHONPATH=src $(VENV)/bin/lint-imports --no-cache --no-logo
	@echo "radon cc: no function in kill/ or scan/ may be above 10"
	@above=$$($(VENV)/bin/radon cc --min C --show-complexity --show-closures src/gpuleash/kill src/gpuleash/scan) \
		&& { test -z "$$above" || { echo "$$above"; false; }; }

check: lint ## Run lint and the quick tests, which need no cluster
	$(PYTEST) -n 2 tests/rule tests/unit $(ARGS)

mutants: ## Break kill/ in every small way, and fail unless the rule's tables catch 90%. ARGS=timing for one module
	@tests/setup $(VENV) build test
	@$(PRIVATE) tests/mutants.py $(ARGS)

test-real: ## Test with real PyTorch, torchrun, Jupyter and tmux
	@tests/setup $(VENV) build headers lab test real
	$(PYTEST) -n 2 tests/real $(ARGS)

test-gpu: ## On a machine with an NVIDIA GPU and PyTorch, test with them. Elsewhere, say why not
	@tests/gpu/run $(VENV) $(ARGS)

test-slurms: ## Run the cluster tests on Debian trixie's and forky's Slurm
	@tests/setup $(VENV) build roots
	tests/in-debian trixie test JOBS=$(JOBS) ARGS="tests/cluster tests/faults tests/rule tests/unit $(ARGS)"
	tests/in-debian forky test JOBS=$(JOBS) ARGS="tests/cluster tests/faults tests/rule tests/unit $(ARGS)"

test-vm: ## Test the package on a booted Debian in QEMU, with systemd and cgroup v2
	@tests/setup $(VENV) build test roots vm
	ROOT_NAME=vm tests/in-debian trixie vm-guest
	LAB_PATIENCE=300 $(PYTEST) tests/vm $(ARGS)

vm-guest:
	tests/vm/provision

deb: ## Build a .deb for this machine's Slurm
rpm: ## Build an .rpm for this machine's Slurm
deb rpm:
	@$(PROVIDE)
	@echo "Taking the build's Python dependencies from pip's index, which needs the network."
	@$(PYTHON) -m venv build/venv && build/venv/bin/pip install -q --disable-pip-version-check '.[lab]'
	@build/venv/bin/python packaging/build.py $@ $(ARGS)

bench: ## Measure the cost, compare with cgroup tracking and the usual scripts, and soak. ARGS=--help for parts
	@tests/setup $(VENV) build headers lab
	@$(PRIVATE) -m benchmarks $(ARGS)
