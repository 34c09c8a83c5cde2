"""All SQL. Instants go in and come out as seconds since the epoch."""
