PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PRINT_SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"

# What `test-hub` runs.
HUB_TESTS ?= $(addprefix tests/,integration/test_keras_hub.py integration/test_keras_hub_lora.py \
	integration/test_gpt2_example.py compat/test_compat.py storage/test_pickles.py \
	keras_objects/test_keras_semantics.py keras_objects/test_lora.py keras_objects/test_offload.py)

PYTEST := -m pytest --numprocesses 2
NEWEST_PYTHON ?= python3.13
DEVICE ?= cpu

.PHONY: demo test test-all test-slow test-cluster test-deepspeed test-device test-gpu test-xla test-hub test-install test-oldest test-newest lint docs bench

demo: .venv/.run
	$(BIN)/python examples/digits_search.py

test: .venv/.dev
	$(BIN)/python $(PYTEST) -m "not cluster and not slow"

test-all: .venv/.dev
	$(BIN)/python $(PYTEST)

test-slow: .venv/.dev
	$(BIN)/python $(PYTEST) -m slow

test-cluster: .venv/.dev
	$(BIN)/python $(PYTEST) -m cluster

test-device: .venv/.dev
	$(BIN)/python -m pytest -p pretend_device tests/devices

test-gpu: .venv/.dev
	$(BIN)/python -c "import torch; assert torch.accelerator.is_available(), 'torch finds no GPU'"
	$(BIN)/python $(PYTEST) tests/devices

test-hub: .venv/.dev .venv-hub/.dev
	.venv-hub/bin/python -m pytest $(HUB_TESTS)

test-deepspeed: .venv-deepspeed/.dev
	PATH=$(CURDIR)/.venv-deepspeed/bin:$$PATH python -m pytest tests/distributed/test_prepared.py \
		tests/integration/test_transformers.py

# The variable keeps the tests' own, plain fits off XLA.
test-xla: .venv-xla/.dev
	USE_TORCH_XLA=0 KERAS_TORCH_DEVICE=cpu .venv-xla/bin/python -m pytest tests/distributed/test_prepared.py

test-install: .venv/.dev
	$(BIN)/python tests/integration/installed.py

test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	sed -n '/^dependencies = /,/^\[tool/p' pyproject.toml | grep -o '"[^"]*>=[^"]*"' \
		| sed 's/"//g; s/\[.*\]//; s/>=/==/' | sort -u > .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/constraints.txt \
		--editable ".[dev]"
	.venv-oldest/bin/python $(PYTEST)

test-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --quiet --editable ".[dev]"
	.venv-newest/bin/python $(PYTEST)

docs: .venv/.docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.run
ifeq ($(DEVICE),cpu)
	$(INSTALL) ".[peers]"
	$(BIN)/python benchmarks/run.py --json build/speed.json
	$(BIN)/python benchmarks/chart.py build/speed.json build/speed.png
	$(BIN)/python benchmarks/digits_search.py
	$(BIN)/python benchmarks/large_search.py
	$(BIN)/python benchmarks/two_processes.py
	$(BIN)/python benchmarks/data_parallel.py
	$(BIN)/python benchmarks/dense_kernel.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/activations.py
	$(BIN)/python benchmarks/tables.py
else
	$(BIN)/python benchmarks/run.py --device $(DEVICE) --json build/speed-$(DEVICE).json \
		--peers ours torch-loop --rounds 2
	$(BIN)/python benchmarks/digits_search.py --device $(DEVICE) --quick
endif

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[docs]"
	touch $@ .venv/.run

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,docs]"
	touch $@ .venv/.docs .venv/.run

# keras-hub needs Keras 3.15. It also declares TensorFlow, which its backbones do not use.
# This environment holds only what differs from .venv, and a .pth file lends it the rest.
.venv-hub/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m venv --clear --without-pip .venv-hub
	$(BIN)/python -m pip --python .venv-hub/bin/python install --quiet --no-deps \
		keras==3.15.1 keras-hub==0.32.0 kagglehub==1.0.2 kagglesdk==0.1.28 regex sentencepiece
	echo "import site; site.addsitedir('$$($(BIN)/python $(PRINT_SITE))')" \
		> "$$(.venv-hub/bin/python $(PRINT_SITE))/shared.pth"
	touch $@

.venv-deepspeed/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-deepspeed
	.venv-deepspeed/bin/python -m pip install --quiet --constraint constraints.txt --editable . \
		hypothesis pandas pytest pytest-timeout pytest-xdist setuptools transformers wheel
	DS_ACCELERATOR=cpu .venv-deepspeed/bin/python -m pip install --quiet --no-build-isolation \
		--constraint constraints.txt deepspeed==0.19.8
	touch $@

# torch-xla 2.9 needs torch 2.9, which is older than the package asks for.
.venv-xla/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-xla
	grep -v '^torch==' constraints.txt > .venv-xla/constraints.txt
	.venv-xla/bin/python -m pip install --quiet --constraint .venv-xla/constraints.txt \
		torch==2.9.0 torch-xla==2.9.0 accelerate cloudpickle greenlet hypothesis keras pandas \
		pytest pytest-timeout pytest-xdist skorch
	.venv-xla/bin/python -m pip install --quiet --no-deps --editable .
	touch $@
