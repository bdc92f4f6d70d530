PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# An editable install copies these, so it is repeated when they change.
PACKAGED := pyproject.toml constraints.txt $(shell find sql alembic -name __pycache__ -prune -o -print)

.PHONY: run test lint soak bench vercel-check

# ARGS goes to the command, as in: make test ARGS="-k drain"
run: .venv/for-run
	$(BIN)/pgdrain dev $(ARGS)

test: .venv/for-development
	$(BIN)/python -m pytest --numprocesses=3 $(ARGS)

lint: .venv/for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/for-development
	$(BIN)/python -m tests.soak $(ARGS)

bench: .venv/for-development
	$(BIN)/python -m benchmarks $(ARGS)

vercel-check: .venv/for-development
	$(BIN)/python -m tests.vercel_check

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "pgdrain needs Python 3.11 or later. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/for-run: $(PACKAGED) | $(BIN)/python
	$(INSTALL) -e '.[postgres,guestcraft]'
	@touch $@

.venv/for-development: $(PACKAGED) | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@touch $@ .venv/for-run
