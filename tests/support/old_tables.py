"""The tables of PHP queues, as `queue db import` finds them."""

import sqlalchemy as sa


def create_flat_table(project, rows, name="tasks"):
    """Each row is a dict, with what differs from a pending task of the service `echo`."""
    columns = {
        "model": sa.String(255),
        "status": sa.String(16),
        "run_category": sa.String(255),
        "payload": sa.Text,
        "number_of_trials": sa.Integer,
    }
    usual = {"model": "echo", "status": "Pending", "run_category": "a", "number_of_trials": 0}
    return create_table(project, name, columns, [usual | row for row in rows])


def create_tree_table(project, rows, name="tasks"):
    numbers = (
        "times_executed",
        "max_executions",
        "executed",
        "child_failed",
        "break_on_child_fail",
    )
    columns = {
        "parent_id": sa.Integer,
        **dict.fromkeys(("queue_group", "status", "processor_id"), sa.String(32)),
        **dict.fromkeys(("created", "first_processed", "last_processed", "timeout"), sa.DateTime),
        **dict.fromkeys(numbers, sa.SmallInteger),
        "task_worker_class": sa.String(64),
        "meta_data": sa.Text,
    }
    usual = dict.fromkeys(numbers, 0) | {"task_worker_class": "job", "status": "pending"}
    return create_table(project, name, columns, [usual | {"meta_data": "[]"} | r for r in rows])


def create_table(project, name, columns, rows):
    """Rows without an id are numbered from 1."""
    table = sa.Table(
        name,
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(column, kind) for column, kind in columns.items()),
        mysql_charset="utf8mb4",
        mariadb_charset="utf8mb4",
    )
    with project.engine.begin() as connection:
        table.create(connection)
        empty = dict.fromkeys(columns)
        connection.execute(table.insert(), [{"id": n, **empty, **r} for n, r in enumerate(rows, 1)])
    return table
