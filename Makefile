PYTHON ?= python3
BIN := .venv/bin
WORK ?= build/experiments
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
OTHER_ENVIRONMENTS := --ignore tests/scale --ignore tests/llamacpp
# Tiny models gain from more processes, not from more threads.
QUICK_TESTS := $(OTHER_ENVIRONMENTS) -m "not slow" --numprocesses auto --maxprocesses 4 --dist worksteal
# The tests that lean on what torch and transformers do.
MODEL_TESTS := tests/models tests/runners tests/extraction tests/prompts tests/test_real_models.py \
	tests/engine/test_reference.py tests/engine/test_scoring.py
FORMAT_TESTS := tests/server/test_server_formats.py tests/server/test_server_tools.py
# Compiling a module at its first import is minutes quicker than compiling all at install, if the result is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo experiments reference lint test test-slow test-full test-oldest test-scale test-gguf test-gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/counterpoint demo

experiments: install
	@test -d "$(DATA)" || { echo "Name the data folder: make experiments DATA=FOLDER" >&2; exit 2; }
	@test ! -e "$(WORK)/data" || test "$(WORK)/data" -ef "$(DATA)" || \
		{ echo "$(WORK) holds results on another data folder. Name a new one with WORK=FOLDER." >&2; exit 2; }
	mkdir -p "$(WORK)" experiments/results
	ln -sfn "$$(cd "$(DATA)" && pwd)" "$(WORK)/data"
	$(MAKE) --keep-going -C "$(WORK)" -f $(CURDIR)/experiments/Makefile BIN=$(CURDIR)/$(BIN)

reference: install
	$(BIN)/python docs/write_reference.py
	$(BIN)/python tests/support/families.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest $(QUICK_TESTS)

test-slow: install
	$(BIN)/pytest $(OTHER_ENVIRONMENTS) -m slow

test-full: test test-slow

# The oldest transformers needs another huggingface-hub, so it has an environment of its own. mistral-common
# is there because it changes which tokenizer transformers loads.
.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --no-compile --constraint constraints-oldest.txt --editable ".[test,server]" \
		httpx mistral-common openai
	touch $@

test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(QUICK_TESTS) $(MODEL_TESTS) $(FORMAT_TESTS)
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -m slow tests/runners/test_families.py $(FORMAT_TESTS)

.venv-scale/installed: pyproject.toml requirements-scale.txt
	$(PYTHON) -m venv .venv-scale
	.venv-scale/bin/python -m pip install --quiet --no-compile $$(grep ^torch== requirements-scale.txt)
	.venv-scale/bin/python -m pip install --quiet --no-deps --no-compile --requirement requirements-scale.txt \
		--editable . --editable tests/scale/cpu_kernels
	touch $@

test-scale: .venv-scale/installed
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 .venv-scale/bin/pytest tests/scale

# llama.cpp compiles for about ten minutes. Its source is kept, because the tests use its converter.
.venv-gguf/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-gguf
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $(CMAKE_ARGS)" .venv-gguf/bin/python -m pip install --quiet --no-compile \
		--constraint constraints.txt --editable ".[gguf,server,eval,test]" httpx sentencepiece
	rm -rf .venv-gguf/source
	.venv-gguf/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
		--constraint constraints.txt --dest .venv-gguf/source llama-cpp-python
	tar -xzf .venv-gguf/source/*.tar.gz -C .venv-gguf/source --strip-components 1
	touch $@

test-gguf: .venv-gguf/installed
	OMP_NUM_THREADS=1 .venv-gguf/bin/pytest tests/llamacpp

.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet --editable ".[vllm,ray,eval,test]"
	touch $@

test-gpu: .venv-gpu/installed
	.venv-gpu/bin/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA device.'"
	.venv-gpu/bin/python benchmarks/gpu.py
	.venv-gpu/bin/pytest tests/runners/test_paged.py -k kernel_equals
	.venv-gpu/bin/pytest tests/scale
	.venv-gpu/bin/python benchmarks/vllm_speed.py $(MODEL)
