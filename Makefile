# Needs only Python 3.11+ and make: each target installs what it uses into .venv.

PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := $(CURDIR)/.venv/bin
QUEUE := "$(BIN)/queue" --config examples/shop/queued.toml

.PHONY: demo test test-fast test-lowest test-rabbitmq4 lint chaos bench

# The shop keeps to its own SQLite file, whatever database the shell points at.
unexport QUEUED_DATABASE_URL

demo: .venv/installed
	@rm -rf examples/shop/.queued
	@"$(BIN)/python" examples/shop/place_orders.py
	$(QUEUE) processor --action=run-queues --stop-when-empty
	$(QUEUE) list
	$(QUEUE) status

test: .venv/installed-test
	.venv/bin/python -m compileall -q queued
	.venv/bin/python -m pytest -n logical --maxprocesses 8 --dist loadfile $(ARGS)

# The unit tier, the backends' contract, and the folders whose tests seldom start a processor.
FAST := tests/unit tests/store tests/client tests/testing tests/services tests/test_config.py

test-fast: override ARGS += $(FAST)
test-fast: test

# The quick tier, with the lowest version that pyproject.toml allows of each dependency.
test-lowest: .venv/lowest/installed
	.venv/lowest/bin/python -m pytest $(or $(ARGS),-n logical --maxprocesses 8 --dist loadfile $(FAST))

# Debian has RabbitMQ 3. This needs micromamba, which installs 4 from conda-forge.
test-rabbitmq4: .venv/installed-test .venv/rabbitmq4/bin/rabbitmq-server
	TEST_RABBITMQ_BIN="$(CURDIR)/.venv/rabbitmq4/bin" .venv/bin/python -m pytest tests/rabbitmq $(ARGS)

# Debian has only MariaDB. With this, which needs micromamba, `make test` also runs MySQL.
.venv/mysql/bin/mysqld: | .venv/bin/pip
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/mysql" -c conda-forge 'mysql-server=8.4'

# Django 6 needs Python 3.12. With this, which needs micromamba, `make test` also runs django.tasks.
.venv/django6/installed: pyproject.toml | .venv/django6/bin/python
	.venv/django6/bin/python -m pip install --quiet --editable '.[web]' 'django>=6' dj-database-url mysqlclient
	@touch $@

.venv/django6/bin/python: | .venv/bin/pip
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/django6" -c conda-forge 'python=3.13' pip

lint: .venv/installed-lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

chaos: .venv/installed-test
	.venv/bin/python -m compileall -q queued
	.venv/bin/python -m tests.chaos $(ARGS)

bench: .venv/installed-test
	.venv/bin/python -m benchmarks $(ARGS)

.venv/bin/pip:
	$(or $(PYTHON),$(error Python 3.11 or newer was not found: name it with PYTHON=)) -m venv .venv

.venv/installed: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable .
	@touch $@

.venv/installed-test: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[test]'
	@touch $@

# Every extra but the contributors' tools, whose versions are left free.
EXTRAS = import tomllib; \
	extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	print(*(f"--extra={name}" for name in extras if name not in ("test", "lint")))

.venv/lowest/installed: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet uv
	.venv/bin/python -m venv --clear .venv/lowest
	.venv/bin/uv pip compile --quiet --python .venv/lowest --resolution lowest-direct --no-deps \
		pyproject.toml $$(.venv/bin/python -c '$(EXTRAS)') --output-file .venv/lowest/versions.txt
	.venv/bin/uv pip install --quiet --python .venv/lowest --constraint .venv/lowest/versions.txt \
		--editable '.[test]'
	@touch $@

.venv/rabbitmq4/bin/rabbitmq-server: | .venv/bin/pip
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/rabbitmq4" -c conda-forge 'rabbitmq-server=4'

# mypy reads the optional dependencies' types too.
.venv/installed-lint: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --quiet --editable '.[lint,otel,rabbitmq,reload,web]'
	@touch $@
