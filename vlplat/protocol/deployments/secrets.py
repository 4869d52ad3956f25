"""Keeping the secrets among a launch's options out of a file, and putting them back from what runs."""

import re
from collections.abc import Sequence

HIDDEN = "<hidden>"
SECRET_OPTIONS = ("engine_args", "pins")

_SECRET_NAME = re.compile(
    r"(?<![a-z])(token|(api|access|secret|private)?keys?|secrets?|passw(or)?d|credentials?|auth(orization)?)(?![a-z])",
    re.IGNORECASE,
)
_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[^\s#]+")  # a user with any password, and a query


def hide(item: str) -> str:
    """Of an engine's argument or a requirement."""
    name, _, value = item.partition("=")
    is_named_secret = _SECRET_NAME.search(item if value.lstrip().startswith(("{", "[")) else name)
    if name.startswith("--") and value and is_named_secret:
        return f"{name}={HIDDEN}"
    return _IN_URL.sub(HIDDEN, item) if "://" in item else item


def restore(written: Sequence[str], running: Sequence[str]) -> list[str]:
    """What has no match among those that run stays hidden."""
    left, restored = list(running), []
    for item in written:
        match = next((own for own in left if HIDDEN in item and hide(own) == item), None)
        restored.append(item if match is None else left.pop(left.index(match)))
    return restored
