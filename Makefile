# Every target sets up what it needs. Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo setup lint test test-full bench scores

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

test-full: lint
	$(PYTEST)

bench: setup
	$(BIN)/python scripts/benchmarks/race.py
	$(BIN)/python scripts/benchmarks/scaling.py

scores: setup
	$(BIN)/python scripts/benchmarks/scores.py
