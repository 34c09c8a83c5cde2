"""Tasks, their states and the decisions about them. Pure: no I/O."""
