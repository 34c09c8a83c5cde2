"""Random faults against real processors, and a checker of the promises. See `__main__`."""
