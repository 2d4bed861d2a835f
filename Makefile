PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint kafka bench soak

install: $(VENV)/.installed

# `make demo KEEP=1` goes on until Ctrl-C.
demo: $(VENV)/.installed
	$(BIN)/streamer demo $(if $(KEEP),--keep-running)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

kafka:
	$(PYTHON) -m tests.broker $(PORT)

bench: $(VENV)/.installed-dev $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

soak: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.soak $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV); torch is large, so the first time takes a few minutes."
	$(PIP) --editable .
	@$(BIN)/python -m compileall -q adapters replay streamer
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(PIP) --editable '.[$*]'
	@touch $@
