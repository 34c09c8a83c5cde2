"""What scenarios are built from: databases, systems, workers, and the timing of a run."""
