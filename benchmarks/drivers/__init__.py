"""One script per system, run by that system's own interpreter. `driver.py` is what they share."""
