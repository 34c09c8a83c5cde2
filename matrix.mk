# Other versions of Python, of the dependencies and of the servers. Each is installed in a folder
# of .venv, from conda-forge, so these targets need micromamba.

PYTHON_CELLS := matrix-python311 matrix-python-newest
DEPENDENCY_CELLS := matrix-lowest matrix-newest
POSTGRES_CELLS := matrix-postgres13 matrix-postgres18
MYSQL_CELLS := matrix-mysql80 matrix-mysql84
SERVER_CELLS := $(POSTGRES_CELLS) $(MYSQL_CELLS) matrix-rabbitmq4
CELLS := $(PYTHON_CELLS) $(DEPENDENCY_CELLS) $(SERVER_CELLS)

.PHONY: matrix $(CELLS) matrix-every-database test-rabbitmq4

matrix: $(CELLS) matrix-every-database

# The whole suite, with each test on all the databases that it can run on.
matrix-every-database: .venv/mysql/bin/mysqld .venv/django6/installed
	CI=true $(MAKE) test ARGS="--every-database $(ARGS)"

# What the cells run.

PYTHON_CORE := tests/unit tests/features/services tests/features/processor/test_leftovers.py \
	tests/features/processor/test_order.py tests/features/shared/test_running.py tests/features/shared/test_stopping.py
DEPENDENCY_CORE := tests/unit tests/features/setup/test_config.py tests/features/store/test_backend_contract.py \
	tests/features/store/test_creation.py tests/features/client/test_async.py tests/features/services/test_round_trip.py \
	tests/features/processor/test_order.py::test_the_highest_priority_runs_first_then_the_lowest_id \
	tests/features/web/test_overview.py tests/features/mysql/test_tls.py::test_a_server_without_tls_is_refused
DATABASE_CORE := tests/features/store/test_backend_contract.py tests/features/store/test_creation.py \
	tests/features/processor/test_order.py \
	tests/faults/test_takeover.py::test_another_processor_takes_over_once_the_lease_has_run_out \
	tests/faults/test_takeover.py::test_a_processor_frozen_inside_its_transaction_does_not_block_the_takeover \
	tests/faults/test_refusals.py::test_each_kind_of_refusal_fails_only_its_task \
	tests/faults/test_refusals.py::test_the_others_in_a_commit_are_stored_once \
	tests/faults/test_refusals.py::test_a_payload_that_cannot_be_read_fails_its_task \
	tests/features/upgrade/test_migration.py::test_upgraded_tables_equal_fresh_ones \
	tests/features/upgrade/test_migration.py::test_racing_upgrades_all_succeed \
	tests/features/shared/test_running.py::test_a_category_that_mixes_kinds_runs_one_task_at_a_time_in_order \
	tests/features/shared/test_running.py::test_a_tree_runs_with_its_hooks \
	tests/features/checkpoints/test_running.py::test_a_process_survives_a_failure_a_wait_and_a_sleep \
	tests/features/checkpoints/test_running.py::test_many_signals_race_with_their_waits_and_timeouts \
	tests/features/limits/test_across_hosts.py::test_running_is_filled_and_never_exceeded \
	tests/features/limits/test_across_hosts.py::test_a_family_shares_a_rate_and_its_idle_allowance_is_deleted

$(PYTHON_CELLS): TESTS = --database=sqlite $(PYTHON_CORE)
$(DEPENDENCY_CELLS): TESTS = --every-database -k 'not mysql8' $(DEPENDENCY_CORE)
$(POSTGRES_CELLS): TESTS = --database=postgresql $(DATABASE_CORE)
$(MYSQL_CELLS): TESTS = --database=mysql8 $(DATABASE_CORE)
matrix-rabbitmq4: TESTS = tests/features/rabbitmq/test_consuming.py tests/features/rabbitmq/test_refusals.py \
	tests/features/rabbitmq/test_sending.py

# A cell's first prerequisite is in the folder that has its Python or its server.

matrix-python311: .venv/python311/installed
matrix-python-newest matrix-newest: .venv/python-newest/installed
matrix-lowest: .venv/lowest/installed
matrix-postgres13: .venv/postgres13/conda-meta
matrix-postgres18: .venv/postgres18/conda-meta
matrix-mysql80: .venv/mysql80/conda-meta
matrix-mysql84: .venv/mysql/conda-meta
matrix-rabbitmq4: .venv/rabbitmq4/conda-meta

$(POSTGRES_CELLS): BIN_VARIABLE = POSTGRES_BIN
$(MYSQL_CELLS): BIN_VARIABLE = MYSQL_BIN
matrix-rabbitmq4: BIN_VARIABLE = TEST_RABBITMQ_BIN

# A skipped test fails, so a cell cannot pass for want of its server.
$(CELLS): export CI = true
# The tests start many processes, which would each compile every module again.
$(CELLS): export PYTHONDONTWRITEBYTECODE =

$(PYTHON_CELLS) $(DEPENDENCY_CELLS):
	$(<D)/bin/python -m pytest $(TESTS) $(ARGS)

$(SERVER_CELLS): | .venv/installed-test
	$(BIN_VARIABLE)="$(CURDIR)/$(<D)/bin" .venv/bin/python -m pytest $(TESTS) $(ARGS)

# What `.ci/run` adds to Debian, which has RabbitMQ 3, no MySQL, and no Python for Django 6.
# `make test` uses the last two if they are there.

test-rabbitmq4: matrix-rabbitmq4

.venv/mysql/bin/mysqld: | .venv/mysql/conda-meta ;

.venv/django6/installed: pyproject.toml | .venv/django6/conda-meta
	$(@D)/bin/python -m pip install --quiet --editable '.[web]' 'django>=6' dj-database-url mysqlclient
	@touch $@

# The installations.

CONDA_python311 := python=3.11
CONDA_python-newest := python
CONDA_lowest := python=3.11
CONDA_django6 := python=3.13 pip
CONDA_postgres13 := postgresql=13
CONDA_postgres18 := postgresql=18
CONDA_mysql80 := mysql-server=8.0
CONDA_mysql := mysql-server=8.4
CONDA_rabbitmq4 := rabbitmq-server=4

.venv/%/conda-meta: | .venv/bin/pip
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" -c conda-forge $(CONDA_$*)

.venv/bin/uv: | .venv/bin/pip
	.venv/bin/pip install --quiet uv

.venv/python311/installed .venv/python-newest/installed .venv/lowest/installed: \
		.venv/%/installed: pyproject.toml | .venv/%/conda-meta .venv/bin/uv
	.venv/bin/uv pip install --quiet --python $(@D) $(VERSIONS) --editable '.[test]'
	@touch $@

.venv/lowest/installed: VERSIONS = --constraint .venv/lowest/versions.txt
.venv/lowest/installed: .venv/lowest/versions.txt

# Every extra but the contributors' tools, whose versions are left free.
EXTRAS = import tomllib; \
	extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	print(*(f"--extra={name}" for name in extras if name not in ("test", "lint")))

.venv/lowest/versions.txt: pyproject.toml | .venv/lowest/conda-meta .venv/bin/uv
	.venv/bin/uv pip compile --quiet --python $(@D) --upgrade --resolution lowest-direct --no-deps \
		pyproject.toml $$(.venv/bin/python -c '$(EXTRAS)') --output-file $@
