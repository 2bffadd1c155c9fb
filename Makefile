PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# What `test-hub` runs. `make test-hub HUB_TESTS=tests` runs everything on Keras 3.15.
HUB_TESTS ?= $(addprefix tests/test_,keras_hub.py compat.py copies.py keras_semantics.py offload.py)

.PHONY: demo test test-hub lint bench

demo: .venv/.run
	$(BIN)/python examples/digits_search.py

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-hub: .venv-hub/.dev
	.venv-hub/bin/python -m pytest --numprocesses 2 --dist loadgroup $(HUB_TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.run
	$(INSTALL) ".[peers]"
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/digits_search.py
	$(BIN)/python benchmarks/two_processes.py
	$(BIN)/python benchmarks/memory.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ .venv/.run

# keras-hub needs Keras 3.15. It also declares TensorFlow, which its backbones do not use.
.venv-hub/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-hub
	sed 's/^keras==.*/keras==3.15.1/' constraints.txt > .venv-hub/constraints.txt
	.venv-hub/bin/python -m pip install --quiet --constraint .venv-hub/constraints.txt \
		--editable ".[dev]" kagglehub==1.0.2 kagglesdk==0.1.28 regex sentencepiece
	.venv-hub/bin/python -m pip install --quiet --no-deps keras-hub==0.32.0
	touch $@
