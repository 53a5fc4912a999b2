PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(PINS)
# Each process has one thread: most tests are too small to gain from more.
# Three keep two cores busy, since tests often wait for a browser, a server or the disk.
PROCESSES ?= 3
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(PROCESSES) --dist loadfile \
	--no-loadscope-reorder
APT = { command -v apt-get >/dev/null || { echo "Put chromium, initdb and promtool on PATH."; exit 1; }; \
	[ "$$(id -u)" = 0 ] || sudo=sudo; $$sudo apt-get update -qq; }
# A setting in this folder keeps Debian from making a database and starting a server for it.
CLUSTERS := /etc/postgresql-common/createcluster.d

.PHONY: demo docs test test-fast test-oldest lint programs

demo: $(VENV)/demo.installed
	$(BIN)/layerknn demo

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build
	@echo "Open build/site/index.html. To search the pages too, run $(BIN)/mkdocs serve."

# Tests start dozens of processes. Under PYTHONDONTWRITEBYTECODE each would compile the package.
test: $(VENV)/dev.installed programs
	$(BIN)/python -m compileall -q src benchmarks
	PATH="$$PATH:$(CURDIR)/build/bin" $(PYTEST) --durations 10

# No framework, browser or PostgreSQL is installed or run.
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
	$(BIN)/mkdocs build --strict

# The tests drive a real browser, start PostgreSQL servers of their own, and check the alert rules.
programs: build/bin/promtool
	@command -v chromium >/dev/null || { $(APT) && $$sudo apt-get install -y -qq chromium; }
	@command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || { \
		$(APT) && $$sudo apt-get install -y -qq --no-install-recommends postgresql-common && \
		$$sudo mkdir -p $(CLUSTERS) && \
		echo "create_main_cluster = false" | $$sudo tee $(CLUSTERS)/no-main.conf >/dev/null && \
		$$sudo apt-get install -y -qq --no-install-recommends postgresql; }

# Installing Debian's package would start a Prometheus server, so one file is taken out of it.
build/bin/promtool:
	@mkdir -p $(@D)
	@if command -v promtool >/dev/null; then ln -sf "$$(command -v promtool)" $@; else \
		$(APT) && cd $(@D) && apt-get download -qq prometheus && \
		dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x --strip-components 3 ./usr/bin/promtool && \
		rm prometheus_*.deb; fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: pyproject.toml $(PINS) | $(BIN)/python
	@echo "Installing layerknn into $(VENV). This takes a minute or two."
	$(INSTALL) --editable ".[app]"
	touch $@

$(VENV)/docs.installed: pyproject.toml $(PINS) | $(BIN)/python
	$(INSTALL) --editable . mkdocs pygments pymdown-extensions
	touch $@

$(VENV)/fast.installed: pyproject.toml $(PINS) requirements-test.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-test.txt
	touch $@

$(VENV)/dev.installed: pyproject.toml $(PINS) requirements-dev.txt requirements-test.txt | $(BIN)/python
	@echo "Installing the development tools into $(VENV). This takes a few minutes."
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
