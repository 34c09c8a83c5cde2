"""Worker processes, as their processor sees them. Nothing here waits, or touches the database."""
