"""A clock for the parts that take one as an argument."""


class Clock:
    """Stands still until a test changes `now`."""

    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now
