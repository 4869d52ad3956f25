"""A count that rises whenever this process's model gets any work done. Its worker judges health by it."""

_count = 0
_loaded = 0.0


def beat(*_: object) -> None:
    """It takes any arguments, so that it can be a hook."""
    global _count
    _count += 1


def note_loading(share: float) -> None:
    """For a load that is long, or that waits for another's: how much of it is done."""
    global _loaded
    _loaded = share
    beat()


def loaded_share() -> float:
    return _loaded


def count() -> int:
    return _count
