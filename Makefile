PYTHON ?= python3
BIN := .venv/bin
# Tiny models gain from more processes, not from more threads.
QUICK_TESTS := --ignore tests/scale -m "not slow" --numprocesses auto --maxprocesses 4

.PHONY: install demo lint test test-slow test-full test-oldest

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/counterpoint demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest $(QUICK_TESTS)

test-slow: install
	$(BIN)/pytest --ignore tests/scale -m slow

test-full: test test-slow

# The oldest transformers needs another huggingface-hub, so it has an environment of its own, with no extras.
.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints-oldest.txt --editable ".[test]"
	touch $@

test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(QUICK_TESTS) --ignore tests/extras
