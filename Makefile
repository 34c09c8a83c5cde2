# Needs only Python 3.11+ and make: each target installs what it uses into .venv.

PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := $(CURDIR)/.venv/bin
QUEUE := "$(BIN)/queue" --config examples/shop/queued.toml

.PHONY: demo test test-databases test-fast lint docs picture chaos bench soak

# The shop keeps to its own SQLite file, whatever database the shell points at.
unexport QUEUED_DATABASE_URL

demo: .venv/installed
	@rm -rf examples/shop/.queued
	@"$(BIN)/python" examples/shop/place_orders.py
	$(QUEUE) processor --action=run-queues --stop-when-empty
	$(QUEUE) list
	$(QUEUE) status

# The tests start thousands of processes, which may not be allowed to cache what they compile.
test: .venv/installed-test
	.venv/bin/python -m compileall -q queued tests/support tests/chaos
	.venv/bin/python -m pytest -n auto --maxprocesses 8 --dist loadfile --durations 20 $(ARGS)

# `make test` runs each test on one database. This runs it on the others, where that matters.
test-databases: override ARGS += --other-databases
test-databases: test

# The unit tier, the backends' contract, and the folders whose tests seldom start a processor.
FAST := tests/unit tests/features/store tests/features/client tests/features/testing tests/features/services tests/features/setup/test_config.py

test-fast: override ARGS += $(FAST)
test-fast: test

lint: .venv/installed-lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python .ci/import_cycles.py
	! command -v php >/dev/null || git ls-files '*.php' | xargs -n 1 php -l >/dev/null

# The manual as a site, in site/. A broken link, or a page that the navigation lacks, fails it.
docs: .venv/installed-docs
	.venv/bin/mkdocs build --strict

picture: .venv/installed-test
	.venv/bin/python -m tests.features.web.picture

chaos: .venv/installed-test
	.venv/bin/python -m compileall -q queued
	.venv/bin/python -m tests.chaos $(ARGS)

bench: .venv/installed-test
	.venv/bin/python -m benchmarks $(ARGS)

soak: .venv/installed-test
	.venv/bin/python -m benchmarks.soak $(ARGS)

.venv/bin/pip:
	$(or $(PYTHON),$(error Python 3.11 or newer was not found: name it with PYTHON=)) -m venv .venv

.venv/installed: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable .
	@touch $@

.venv/installed-test: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[test]'
	@touch $@

.venv/installed-docs: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[docs]'
	@touch $@

# mypy reads the optional dependencies' types too.
.venv/installed-lint: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[lint,otel,rabbitmq,reload,web]'
	@touch $@

include chaos.mk
include matrix.mk
