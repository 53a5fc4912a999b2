PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(PINS)
# Each process has one thread: most tests are too small to gain from more.
PROCESSES ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(PROCESSES) --dist loadfile

.PHONY: demo test test-fast test-oldest lint browser

demo: $(VENV)/demo.installed
	$(BIN)/layerknn demo

test: $(VENV)/dev.installed browser
	$(PYTEST) --durations 10

# Neither a framework nor a browser is installed or run.
test-fast: $(VENV)/fast.installed
	$(PYTEST) --fast -m "not slow" -q

# The fast tests, in a venv that has exactly the lower bounds of pyproject.toml.
test-oldest: build/oldest.txt
	$(MAKE) test-fast VENV=.venv-oldest PINS=$<

build/oldest.txt: pyproject.toml
	mkdir -p $(@D)
	grep -oE '[a-z][a-z0-9-]*>=[0-9.]+' $< | sed 's/>=/==/' > $@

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

$(VENV)/demo.installed: pyproject.toml $(PINS) | $(BIN)/python
	@echo "Installing layerknn into $(VENV). This takes a minute or two."
	$(INSTALL) --editable ".[app]"
	touch $@

$(VENV)/fast.installed: pyproject.toml $(PINS) requirements-test.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-test.txt
	touch $@

$(VENV)/dev.installed: pyproject.toml $(PINS) requirements-dev.txt requirements-test.txt | $(BIN)/python
	@echo "Installing the development tools into $(VENV). This takes a few minutes."
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
