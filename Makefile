PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: serve test quick lint format

serve: .venv/serving  ## Serve models/mnist on 127.0.0.1:8000. Flags go in ARGS.
	$(BIN)/demur serve $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

quick: .venv/developing  ## The tests that start no server, browser or fit.
	$(PYTEST) -m 'not slow' $(ARGS)

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/developing
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Demur needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/serving: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/developing: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[train,ray,postgres,dev]'
	@touch $@ .venv/serving
