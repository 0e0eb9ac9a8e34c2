PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: venv demo test lint gpu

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
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: venv | trl_fork/vendor
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m scripts.typecheck

# With the Python that has your torch, and so not with the venv. PARTS may be any of: tests offline online
gpu: | trl_fork/vendor
	$(PYTHON) -m scripts.gpu $(PARTS)
