"""Why a launch or a scaling cannot go on beside what is running."""

from collections.abc import Iterable, Sequence

from vlplat.protocol.errors import VlplatError
from vlplat.protocol.launch import flag_of
from vlplat.protocol.models import Launch, LaunchOptions

_LONGEST_VALUE, _FILES_NAMED = 40, 5


def other_launch(running: Launch, asked: Launch) -> VlplatError:
    other = running.source
    if running.source == asked.source:
        other = f"with other options: {_differences(running.options, asked.options)}"
    message = (
        f"{running.name} is already running {other}. `vlplat update` changes it; or give another --name."
    )
    return VlplatError(message, 409, "name_taken", "model_uid")


def check_aliases(asked: Launch, running: Iterable[Launch]) -> None:
    """Or a model would take over another's requests."""
    names = {asked.name, *asked.options.aliases}
    for other in (other for other in running if other.name != asked.name):
        if taken := names & {other.name, *other.options.aliases}:
            message = f"{other.name} already answers to {min(taken)}. Terminate it, or choose another name."
            raise VlplatError(message, 409, "name_taken", "model_uid" if asked.name in taken else "aliases")


def changed_files(name: str, files: Sequence[str]) -> VlplatError:
    listed = ", ".join(files[:_FILES_NAMED]) + ", …" * (len(files) > _FILES_NAMED)
    return VlplatError(
        f"{name} is already running, and its files have changed since it was loaded: {listed}. To serve the "
        "new ones, run `vlplat update` on it.",
        409,
        "checkpoint_changed",
    )


def updating(name: str) -> VlplatError:
    message = f"{name} is being updated. Wait for that, or end it with `vlplat update NAME --cancel`."
    return VlplatError(message, 409, "update_in_progress")


def terminated(name: str, before: str) -> VlplatError:
    return VlplatError(f"{name} was terminated before {before}.", 409, "model_terminated")


def superseded(name: str, asked: int, later: int) -> VlplatError:
    message = f"{name} was not scaled to {asked}: a later request scaled it to {later}."
    return VlplatError(message, 409, "scale_superseded")


def _differences(running: LaunchOptions, asked: LaunchOptions) -> str:
    has, wants = running.given(), asked.given()
    parts = []
    for option in (option for option in LaunchOptions.model_fields if has.get(option) != wants.get(option)):
        flag = flag_of(option)
        now, then = _shown(has.get(option)), _shown(wants.get(option))
        parts.append(f"{flag} differs" if now == then else f"{flag} is {now} there, and {then} here")
    return "; ".join(parts)


def _shown(value: object) -> str:
    if value is None:
        return "left out"
    is_short = not isinstance(value, bool | list | dict) and len(str(value)) <= _LONGEST_VALUE
    return str(value) if is_short and str(value).isprintable() else "given"
