PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(PYTHON) deploy/install.py $(VENV) --editable
# Many tests wait for a server, so a third worker pays even on two cores.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal

.PHONY: install demo test quick lint test-oldest test-installed kafka bench soak

# `make install EXTRAS=s3,exchange` adds extras.
install: $(VENV)/.installed$(if $(EXTRAS),-$(EXTRAS))

# `make demo KEEP=1` goes on until Ctrl-C.
demo: $(VENV)/.installed
	@$(BIN)/streamer demo $(if $(KEEP),--keep-running)

test: $(VENV)/.installed-dev
	$(PYTEST)

# The tests that need no server, browser or market data.
quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# The tests, on the lowest version of each library that pyproject.toml allows.
test-oldest: $(VENV)/.installed-dev
	$(BIN)/uv venv --allow-existing --python $(PYTHON) .cache/oldest
	$(BIN)/uv pip install --python .cache/oldest --resolution lowest-direct --editable '.[dev]'
	.cache/oldest/bin/pytest --numprocesses 3 --dist worksteal

# What a user gets from a wheel, and from the git URL of the last commit.
test-installed: $(VENV)/.installed-dev
	$(BIN)/uv build --clear --out-dir .cache/dist
	set -e; for source in .cache/dist/*.whl "git+file://$(CURDIR)"; do \
		$(BIN)/uv venv --clear --python $(PYTHON) .cache/installed; \
		$(BIN)/uv pip install --python .cache/installed "$$source"; \
		$(BIN)/python -m tests.installed .cache/installed; \
	done

kafka:
	$(PYTHON) -m tests.broker $(PORT)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

soak: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.soak $(ONLY)

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(INSTALL)
	@touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt
	@$(INSTALL) --extras $*
	@touch $(VENV)/.installed $@
