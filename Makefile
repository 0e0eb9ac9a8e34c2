PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
PARALLEL := --numprocesses $(WORKERS) --dist worksteal

.PHONY: venv demo test test-quick test-upstream lint gpu

venv: $(VENV)/.installed

$(VENV)/.installed: requirements-dev.txt setup.py pyproject.toml trl_fork/upstream.toml | trl_fork/vendor
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements-dev.txt -e ".[peft,vlm,video,generation-metrics]"
	touch $@

trl_fork/vendor:
	$(PYTHON) -m scripts.series apply

demo: venv | trl_fork/vendor
	$(BIN)/python examples/demo.py

test: venv | trl_fork/vendor
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL)

test-quick: venv | trl_fork/vendor
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) -m quick

# TRL is a clone of trl. ONLY may name some of its test files.
test-upstream: venv | trl_fork/vendor
	OMP_NUM_THREADS=1 $(BIN)/python -m scripts.upstream_tests $(or $(TRL),$(error Set TRL to a clone of trl)) $(PARALLEL) $(ONLY)

lint: venv | trl_fork/vendor
	$(BIN)/python -m ruff check . trl_fork/vendor/tests/*.py
	$(BIN)/python -m ruff format --check . trl_fork/vendor/tests/*.py
	$(BIN)/python -m scripts.typecheck

# With the Python that has your torch, and so not with the venv. With DATA, a folder of public rows, it also times steps.
gpu: | trl_fork/vendor
	$(PYTHON) -m scripts.gpu $(if $(DATA),--data $(DATA))
