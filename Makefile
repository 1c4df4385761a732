# Every target builds or reuses .venv.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ulpscope-ready
# CI installs the built wheel in place of the checkout, and with a faster installer.
PROJECT ?= -e .
INSTALL ?= $(BIN)/python -m pip install --quiet
CONSTRAINTS ?= constraints.txt
NOTEBOOK ?= notebooks/01_matrix_exp.ipynb
ROOT_FLAG := $(if $(filter 0,$(shell id -u)),--allow-root)

.PHONY: lab test test-oldest test-newest answers lint env venv browser notebooks builds test-builds data screenshot

lab: $(READY)
	$(BIN)/jupyter lab $(ROOT_FLAG) --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/$(NOTEBOOK) $(LAB_ARGS)

test: browser
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

answers: $(READY)
	PYTHONPATH=benchmarks $(MAKE) test PYTEST_ARGS="-p answers $(PIN) $(PYTEST_ARGS)"

# Every lower bound of pyproject.toml, exactly.
test-oldest: build/oldest.txt
	$(MAKE) test VENV=build/oldest CONSTRAINTS=$<

build/oldest.txt: pyproject.toml
	mkdir -p build
	grep -oE '[A-Za-z_-]+>=[0-9.]+' $< | sed 's/>=/==/' > $@

test-newest:
	rm -rf build/newest
	$(MAKE) test VENV=build/newest CONSTRAINTS=/dev/null

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

env: $(READY)

venv:
	@test -x $(BIN)/python || test -n "$(PYTHON)" || \
		{ echo "ulpscope needs Python 3.11 or newer. Name one: make PYTHON=/path/to/python"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)

$(READY): pyproject.toml $(CONSTRAINTS)
	@$(MAKE) --no-print-directory venv
	$(INSTALL) -c $(CONSTRAINTS) $(PROJECT)"[lab,torch,jax,onnxruntime,models,dask,dev]" || { \
		echo "Trying without ONNX Runtime, which is late with wheels for a new Python."; \
		$(INSTALL) -c $(CONSTRAINTS) $(PROJECT)"[lab,torch,jax,models,dask,dev]"; }
	@$(INSTALL) -c $(CONSTRAINTS) $(PROJECT)"[paddle]" || \
		echo "Paddle could not be installed for this Python and platform. The notebooks will use torch instead."
	touch $@

browser: $(READY)
	@$(BIN)/python tests/helpers/chromium.py

notebooks: $(READY)
	$(BIN)/python tests/helpers/execution.py $(NOTEBOOKS)

builds: $(READY)
	$(BIN)/python data/builds.py

test-builds: builds
	$(BIN)/python -m pytest -m builds $(PYTEST_ARGS)

data: $(READY)
	$(BIN)/python data/remake.py $(PARTS)

screenshot: browser
	ULPSCOPE_SCREENSHOTS=docs $(BIN)/python -m pytest -m browser
