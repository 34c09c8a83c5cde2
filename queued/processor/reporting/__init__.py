"""Reports outcomes in the log, in the metrics and on a progress bar."""
