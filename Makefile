PYTHON ?= python3
# The development environment pins torch; for a CUDA build, pass your own requirement or index.
TORCH ?= torch==2.13.0
DEVICE ?= cpu
# Where `test-oldest` builds its environment.
OLDEST ?= .venv-oldest
BIN := .venv/bin

.PHONY: demo test test-fast test-oldest test-gpu lint docs bench dev oldest

demo: .venv/examples.stamp
	$(BIN)/python examples/digits.py

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadgroup -q

test-fast: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadgroup -q -m "not slow"

test-oldest: oldest
	PYTHONPATH="$(CURDIR)/src" $(OLDEST)/bin/python -m pytest -n 2 --dist loadgroup -q -m "not slow"

# Installs nothing: it runs with the machine's own Python.
test-gpu:
	$(PYTHON) gpu_check.py

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

# Strict: a broken link or a malformed docstring fails the build.
docs: .venv/dev.stamp
	$(BIN)/zensical build --clean --strict

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks --device $(DEVICE)

dev: .venv/dev.stamp

oldest: $(OLDEST)/oldest.stamp

# One stamp for each extra of pyproject.toml.
.venv/%.stamp: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@

# conda-forge has the CPU build of an old torch, and pip is told to keep it.
$(OLDEST)/oldest.stamp: pyproject.toml .ci/oldest.txt
	test -x $(OLDEST)/bin/pip || micromamba create --yes --quiet --prefix "$(abspath $(OLDEST))" \
		--channel conda-forge python=3.10 pytorch-cpu=2.6 pip
	$(OLDEST)/bin/python -m pip install --quiet --constraint .ci/oldest.txt --editable ".[test,wandb]"
	touch $@
