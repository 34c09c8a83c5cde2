"""Does the work that must not hold up the main thread, each kind on a thread of its own."""
