"""Lists the forms of a letter, for databases that know the case of ASCII letters only."""

from collections import defaultdict
from functools import cache

# No later character has a case.
_END_OF_CASED = 0x1F000


def forms(character: str) -> str:
    """Return the characters that differ from this one only in case, and the character itself."""
    return _forms_by_fold().get(character.casefold(), character)


def fold(text: str) -> str:
    """Give each letter its usual form, which is in lower case."""
    return "".join(map(_usual, text))


def usual_forms(text: str) -> dict[str, str]:
    """Map the other forms of the text's letters to the usual one. An ASCII text needs none."""
    letters = set() if text.isascii() else set(fold(text))
    others = ((other, usual) for usual in sorted(letters) for other in forms(usual))
    return {other: usual for other, usual in others if other != usual and not other.isascii()}


def _usual(character: str) -> str:
    if character.isascii():
        return character.lower()
    every = forms(character)
    return min(every, key=lambda form: (form != form.casefold(), not form.islower(), form))


@cache
def _forms_by_fold() -> dict[str, str]:
    found: dict[str, str] = defaultdict(str)
    for character in map(chr, range(_END_OF_CASED)):
        if character.lower() != character.upper():
            found[character.casefold()] += character
    return dict(found)
