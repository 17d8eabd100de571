PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: run test pytest lint style types test-install bench pins

run: $(VENV)/.run
	$(BIN)/stepscope $(ARGS)

# A first mypy takes minutes, so it runs in the time that the tests leave idle.
test: style
	$(MAKE) --jobs 2 --keep-going types pytest

# One thread a process: the tests run side by side, and their tensors are tiny. A browser test
# keeps a server, a worker and Chromium busy, so those take turns.
pytest: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not browser" --numprocesses auto --maxprocesses 4 --dist loadfile
	OMP_NUM_THREADS=1 $(BIN)/pytest -m browser

lint: style types

style: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports

types: $(VENV)/.dev
	nice $(BIN)/mypy

test-install: $(VENV)/.dev
	$(BIN)/pytest --capture no tests/install/check_install.py

bench: $(VENV)/.run
	$(BIN)/python benchmarks/speed.py $(ARGS)

# Pins whatever the environment now holds, without the builds that belong to one platform.
pins: $(VENV)/.dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' | grep -v -E '^(triton|nvidia-|cuda-)' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/.run
