"""Reads a database's definitions and rows, so that two states can be compared."""

import re

import sqlalchemy

_POSTGRES_DEFINITIONS = """
    SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default,
        collation_name) FROM information_schema.columns WHERE table_schema = :schema
    UNION ALL SELECT pg_get_indexdef(indexrelid) || indisvalid FROM pg_index
        JOIN pg_class ON oid = indexrelid WHERE relnamespace = to_regnamespace(:schema)
    UNION ALL SELECT concat_ws(' ', relname, reloptions, relacl) FROM pg_class
        WHERE relnamespace = to_regnamespace(:schema)
    UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
        WHERE connamespace = to_regnamespace(:schema)
    UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc
        WHERE pronamespace = to_regnamespace(:schema)
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
"""


def table_names(project):
    return sqlalchemy.inspect(project.engine).get_table_names(project.settings.get("schema"))


def _in_one_spelling(sql):
    """Even out the spellings that mean the same, since SQLite keeps a definition's text."""
    sql = re.sub(r'"|(?<=\()\s+|\s+(?=\))|(?<=INTEGER) NOT NULL(?= PRIMARY KEY)', "", sql)
    return re.sub(r"NOT NULL (DEFAULT \(strftime\(.*?\)\))", r"\1 NOT NULL", sql)


def definitions(project):
    """Return every table, column, index, constraint and trigger, and the recorded versions."""
    schema = project.settings.get("schema")
    if project.engine.name == "sqlite":
        created = project.sql("SELECT coalesce(sql, name) FROM sqlite_master")
        found = [(_in_one_spelling(each),) for (each,) in created]
    elif project.engine.name == "mysql":
        prefix = f"{schema}." if schema else ""
        created = (
            project.sql(f"SHOW CREATE TABLE {prefix}{t}")[0][1] for t in table_names(project)
        )
        # MySQL also records the client's character set with each literal.
        varying = re.compile(r" AUTO_INCREMENT=\d+|_(latin1|utf8mb[34])(?=')")
        found = [(varying.sub("", each),) for each in created]
    else:
        found = project.sql(_POSTGRES_DEFINITIONS, schema=schema or "public")
    for table in {"queue_version", "queue_migrations"}.intersection(table_names(project)):
        found += project.sql(
            f"SELECT * FROM {schema}.{table}" if schema else f"SELECT * FROM {table}"
        )
    return sorted(" ".join(" ".join(row).split()) for row in found)


def columns(project):
    inspector = sqlalchemy.inspect(project.engine)
    return {t: [each["name"] for each in inspector.get_columns(t)] for t in table_names(project)}


def rows(project, columns_by_table):
    return {
        table: project.sql(f"SELECT {', '.join(names)} FROM {table} ORDER BY 1")
        for table, names in columns_by_table.items()
    }
