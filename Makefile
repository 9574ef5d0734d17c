PYTHON ?= python3
# The development environment pins torch; for a CUDA build, pass your own requirement or index.
TORCH ?= torch==2.13.0
DEVICE ?= cpu
BIN := .venv/bin

.PHONY: demo test test-fast test-gpu lint bench

demo: .venv/examples.stamp
	$(BIN)/python examples/digits.py

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadgroup -q

test-fast: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadgroup -q -m "not slow"

test-gpu: .venv/dev.stamp .venv/bench.stamp
	$(BIN)/pytest -q -rs -m gpu
	@if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; \
	then $(BIN)/python -m benchmarks --device cuda --width 8192; \
	else echo "No CUDA device: the benchmark is skipped."; fi

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks --device $(DEVICE)

# One stamp for each extra of pyproject.toml.
.venv/%.stamp: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
