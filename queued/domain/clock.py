"""Recognizes the times that were stored while the database's clock was fast.

The rule is the same for all of them. Nothing can have happened in the future, so a time that
follows from such a moment moves back with it: a wait keeps its length, and begins anew.
"""

# A transaction reads the clock once, and may then see what others have stored a little later.
SLACK = 60.0


def is_future(moment: float, now: float) -> bool:
    """Tell whether a moment that is said to have passed can only come from a fast clock."""
    return moment > now + SLACK
