# Every target sets up what it needs. Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo setup lint test test-install test-full test-release site notebooks bench bench-compile wheelhouse reproduce

demo: setup
	$(BIN)/jaxrl train ppo CartPole-v1 --seeds 8 --steps 100k --num-evals 40 --eval-at-start --plot demo.png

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
	$(BIN)/lint-imports --no-logo

test: lint
	$(PYTEST) -m 'not full'

test-install:
	$(PYTHON) tools/try_install.py

test-full: lint
	$(PYTEST) -m 'not release'

test-release: lint
	$(PYTEST)

# .venv's JAX has no GPU. Where $(PYTHON)'s has an accelerator, that runs, with the wheelhouse.
ifeq ($(filter bench,$(MAKECMDGOALS))$(MERGE),bench)
ACCELERATOR := $(shell $(PYTHON) -c 'import jax; assert jax.default_backend() != "cpu"' 2>/dev/null && echo yes)
endif
BENCH := $(if $(ACCELERATOR),$(PYTHON) tools/benchmarks/wheelhouse.py run,$(BIN)/python)

bench: $(if $(ACCELERATOR),,setup)
	$(BENCH) tools/benchmarks/race.py $(if $(MERGE),--merge "$(MERGE)")
	$(if $(MERGE),,$(BENCH) tools/benchmarks/scaling.py)
	$(if $(MERGE),,$(BENCH) tools/benchmarks/width.py)

bench-compile: .venv-h100/.installed
	.venv-h100/bin/python tools/benchmarks/counts.py $(if $(ROWS),--only $(ROWS))

.venv-h100/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "The fused kernels need Python 3.12 or later: try make bench-compile PYTHON=python3.12")'
	test -x .venv-h100/bin/pip || $(PYTHON) -m venv .venv-h100
	@echo "Installing JAX's CUDA plugin and Triton into .venv-h100. This takes about 6 GB, once."
	.venv-h100/bin/pip install --quiet -c constraints.txt -e '.[cuda,pgx,triton]'
	touch $@

wheelhouse: setup
	$(BIN)/python tools/benchmarks/wheelhouse.py gather $(if $(NODE_PYTHON),--python-version $(NODE_PYTHON))

reproduce: setup
	set -f; $(BIN)/python tools/benchmarks/reproduce.py $(ROWS) $(if $(DATA),--data "$(DATA)")

site: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

notebooks: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python tools/run_notebooks.py
