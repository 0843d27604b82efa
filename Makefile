# Every target does its own set-up, and needs root.
PREFIX ?= /usr/local
HOME_VENV ?= /opt/gpuleash
VENV ?= /var/cache/gpuleash/venv
JOBS ?= 4
ARGS ?=

export PYTHONDONTWRITEBYTECODE := 1
export PATH := $(PATH):/usr/sbin:/sbin
# In a PID namespace of its own, nothing that runs can signal the host's processes or outlive the target.
PRIVATE = unshare --pid --fork --kill-child --mount-proc tini -g -- env PYTHONPATH=tests:. $(VENV)/bin/python
PYTEST = $(PRIVATE) -m pytest -p no:cacheprovider

.PHONY: help install demo test lint test-real test-slurms deb rpm bench

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

install: ## Install gpuleash on this node, and print the lines for Slurm's files
	@tests/setup $(HOME_VENV) build $$(test -e /usr/bin/srun && echo headers)
	@umask 022; $(HOME_VENV)/bin/pip install -q --disable-pip-version-check .
	@install -d $(PREFIX)/bin && ln -sfn $(HOME_VENV)/bin/gpuleash $(PREFIX)/bin/gpuleash
	@$(HOME_VENV)/bin/gpuleash install --prefix $(PREFIX) $(ARGS)

demo: ## Leak GPUs on a private Slurm cluster, without gpuleash and with it
	@tests/setup $(VENV) build headers lab
	@$(PRIVATE) -m lab.demo

test: ## Run ruff, mypy and every test but those of test-real
	@tests/setup $(VENV) build headers lab test
	@$(MAKE) --no-print-directory lint
	$(PYTEST) -n $(JOBS) --ignore tests/real $(ARGS)

lint: ## Run ruff and mypy
	@tests/setup $(VENV) build test
	$(VENV)/bin/ruff check --no-cache . tests/lab/programs/hold tests/lab/programs/stall-fs
	$(VENV)/bin/ruff format --no-cache --check .
	$(VENV)/bin/mypy --cache-dir /dev/null

test-real: ## Test with real PyTorch, torchrun, Jupyter and tmux
	@tests/setup $(VENV) build headers lab test real
	$(PYTEST) -n 2 tests/real $(ARGS)

test-slurms: ## Run the cluster tests on Debian trixie's and forky's Slurm
	@tests/setup $(VENV) build roots
	tests/in-debian trixie test JOBS=$(JOBS) ARGS="tests/cluster tests/faults tests/unit $(ARGS)"
	tests/in-debian forky test JOBS=$(JOBS) ARGS="tests/cluster tests/faults tests/unit $(ARGS)"

deb: ## Build a .deb for this machine's Slurm
rpm: ## Build an .rpm for this machine's Slurm
deb rpm:
	@tests/setup $(VENV) build headers lab
	@$(VENV)/bin/python packaging/build.py $@ $(ARGS)

bench: ## Measure the cost, compare with cgroup tracking and the usual scripts, and soak. ARGS=--help for parts
	@tests/setup $(VENV) build headers lab
	@$(PRIVATE) -m benchmarks $(ARGS)
