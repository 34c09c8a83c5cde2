"""Runs migration 0001 for Alembic, in the caller's transaction or as part of its script."""

from alembic import context
from sqlalchemy import text
from sqlalchemy.schema import CreateSchema

from queued.store.tables import VERSION_TABLE

given = context.config.attributes
connection = given["connection"]
schema = given["schema"]

context.configure(
    connection=connection,
    dialect_name=given["dialect"],
    dialect_opts={"paramstyle": "named"},
    version_table=VERSION_TABLE,
    version_table_schema=schema,
    # The caller begins and commits, because migration 0002 follows in the same transaction.
    transactional_ddl=False,
    literal_binds=connection is None,
)
# Even with IF NOT EXISTS, creating a schema takes a right that its owner may lack.
exists = text("SELECT 1 FROM pg_namespace WHERE nspname = :schema").bindparams(schema=schema)
if schema and not (connection and connection.scalar(exists)):
    context.execute(CreateSchema(schema, if_not_exists=True))
context.run_migrations()
