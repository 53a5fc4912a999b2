PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-fast lint browser

demo: $(VENV)/demo.installed
	$(BIN)/layerknn demo

# Two processes of one thread each: most tests are too small to gain from threads.
test: $(VENV)/dev.installed browser
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --durations 10

# Neither a framework nor a browser is installed or run.
test-fast: $(VENV)/fast.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --fast -m "not slow" -q

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The report's tests drive a real browser.
browser:
	@command -v chromium >/dev/null || { \
		command -v apt-get >/dev/null || { echo "Install Chromium as 'chromium' on PATH."; exit 1; }; \
		[ "$$(id -u)" = 0 ] || sudo=sudo; \
		$$sudo apt-get update -qq && $$sudo apt-get install -y -qq chromium; }

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing layerknn into $(VENV). This takes a minute or two."
	$(INSTALL) --editable ".[app]"
	touch $@

$(VENV)/fast.installed: pyproject.toml constraints.txt requirements-test.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-test.txt
	touch $@

$(VENV)/dev.installed: pyproject.toml constraints.txt requirements-dev.txt requirements-test.txt | $(BIN)/python
	@echo "Installing the development tools into $(VENV). This takes a few minutes."
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
