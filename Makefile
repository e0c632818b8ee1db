# Every target sets up what it needs. Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo setup lint test test-install test-full docs bench reproduce

demo: setup
	$(BIN)/jaxrl train ppo CartPole-v1 --seeds 8 --plot demo.png

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxrl needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. This takes a couple of minutes, once."
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p jaxrl

test: lint
	$(PYTEST) -m 'not full'

test-install:
	$(PYTHON) scripts/try_install.py

test-full: lint
	$(PYTEST)

bench: setup
	$(BIN)/python scripts/benchmarks/race.py
	$(BIN)/python scripts/benchmarks/scaling.py

reproduce: setup
	set -f; $(BIN)/python scripts/benchmarks/reproduce.py $(ROWS) $(if $(DATA),--data "$(DATA)")

docs: setup
	$(BIN)/python scripts/api_reference.py
