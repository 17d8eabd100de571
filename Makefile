PYTHON ?= python3
VENV := .venv
LOWEST := .venv-lowest
CLIENTS := .venv-clients
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
# One thread a process: the tests run side by side, and their tensors are tiny.
PYTEST := OMP_NUM_THREADS=1 PYTHONHASHSEED=0 $(BIN)/pytest
SPREAD := --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: run test test-quick test-page test-rest lint style types test-install test-llama-cpp test-clients test-lowest bench pins

run: $(VENV)/.run
	$(BIN)/stepscope $(ARGS)

# Side by side, since each leaves a core idle much of the time.
test: style
	$(MAKE) --jobs 3 --keep-going --output-sync types test-page test-rest

test-quick: style
	$(PYTEST) -m "not (slow or browser or hub)" $(SPREAD)

test-page: $(VENV)/.dev
	$(PYTEST) -m browser

test-rest: $(VENV)/.dev
	$(PYTEST) -m "not browser" $(SPREAD)

lint: style types

style: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports

types: $(VENV)/.dev
	nice $(BIN)/mypy

test-install: $(VENV)/.dev
	$(BIN)/pytest --capture no tests/install/check_install.py

# Needs llama.cpp's server, on the PATH or as LLAMA_SERVER.
test-llama-cpp: $(VENV)/.dev
	$(PYTEST) --capture no tests/remote/check_llama_cpp.py

# LangChain and lm-eval bring many dependencies, so they get an environment of their own.
test-clients:
	$(MAKE) $(CLIENTS)/.dev VENV=$(CLIENTS)
	$(CLIENTS)/bin/pip install langchain-openai 'lm-eval[api]' accelerate
	LANGSMITH_TRACING=false HF_HUB_DISABLE_TELEMETRY=1 HF_UPDATE_DOWNLOAD_COUNTS=0 \
		$(CLIENTS)/bin/pytest --capture no tests/serving/check_clients.py

# The tests in an environment of their own, with each dependency at its lower bound.
test-lowest:
	mkdir -p $(LOWEST)
	sed -n -E 's/.*"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(LOWEST)/constraints.txt
	$(MAKE) --keep-going test-rest test-page VENV=$(LOWEST) CONSTRAINTS=$(LOWEST)/constraints.txt

bench: $(VENV)/.run
	$(BIN)/python benchmarks/speed.py $(ARGS)

# Pins whatever the environment now holds, without the builds that belong to one platform.
pins: $(VENV)/.dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' | grep -v -E '^(triton|nvidia-|cuda-)' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install --constraint $(CONSTRAINTS) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install --constraint $(CONSTRAINTS) --editable '.[dev]'
	touch $@ $(VENV)/.run
