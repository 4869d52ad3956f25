"""`vlplat keys`."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlplat.cli import local_server
from vlplat.cli.flags import AsJson
from vlplat.cli.terminal import print_json, print_table, say
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

if TYPE_CHECKING:
    from vlplat.client.client import Client
    from vlplat.cluster.supervisor.keyring import Keyring
    from vlplat.protocol.keys import KeyInfo, KeyRole, NewKey

app = typer.Typer(help="Make, limit, list and revoke API keys.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Who or what has the key.")]
Rpm = Annotated[int | None, typer.Option(metavar="N", help="Requests a minute.")]
Tpm = Annotated[
    int | None, typer.Option(metavar="N", help="Tokens a minute, of prompts and answers together.")
]
Concurrency = Annotated[int | None, typer.Option(metavar="N", help="Requests that are open at once.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="NAME", help="A model that it may use, and no others. Repeatable."),
]
Expires = Annotated[
    str | None, typer.Option(metavar="DURATION", help="How long it works from now, like 90m, 12h, 30d or 2w.")
]

_FIELDS = {"rpm": "rpm", "tpm": "tpm", "concurrency": "concurrency", "model": "models", "expires": "expires"}


@app.command()
def create(
    name: Name,
    role: Annotated[
        str, typer.Option(help="chat, or admin, which may also manage models and keys.")
    ] = "chat",
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    models: Models = None,
    expires: Expires = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, and print it once. From then on, every caller needs one."""
    from vlplat.protocol.keys import has_expired

    if role not in ("chat", "admin"):
        raise VlplatError("--role is chat or admin.")
    limits = _given(rpm=rpm, tpm=tpm, concurrency=concurrency, models=models or None, expires=expires)
    with _keys() as keys:
        made = keys.create_key(name, "admin" if role == "admin" else "chat", **limits)
        print_json(made.model_dump()) if as_json else print(made.key)
        say(
            f"That is the {role} key {name}. It is not shown again. Commands read theirs from VLPLAT_API_KEY."
        )
        if not any(info.role == "admin" and not has_expired(info) for info in keys.list_keys()):
            say("To launch or stop models, make one more with --role admin.")


@app.command()
def update(
    name: Name,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    models: Models = None,
    expires: Expires = None,
    lift: Annotated[
        list[str] | None,
        typer.Option(metavar="LIMIT", help="Remove rpm, tpm, concurrency, model or expires. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's limits, at once. The others stay, and so does its secret."""
    limits = _given(rpm=rpm, tpm=tpm, concurrency=concurrency, models=models or None, expires=expires)
    for flag in lift or ():
        if flag not in _FIELDS:
            raise VlplatError("--lift takes rpm, tpm, concurrency, model or expires.")
        if limits.setdefault(_FIELDS[flag], None) is not None:
            raise VlplatError(f"Give --{flag} or --lift {flag}, and not both.")
    if not limits:
        raise VlplatError("Give a limit to change, like --rpm 60 or --lift rpm.")
    with _keys() as keys:
        changed = keys.update_key(name, **limits)
    print_json(changed.model_dump()) if as_json else _print_keys([changed])


@app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """Show the keys and their limits, without their secrets."""
    with _keys() as keys:
        listed = keys.list_keys()
    if as_json:
        print_json([info.model_dump() for info in listed])
    elif listed:
        _print_keys(listed)
    else:
        say("There is no key. `vlplat keys create NAME` makes one.")


@app.command()
def revoke(
    name: Name,
    allow_keyless: Annotated[bool, typer.Option("--allow-keyless", help="Even if it is the last.")] = False,
) -> None:
    """Make a key useless, at once."""
    with _keys() as keys:
        keys.revoke_key(name, allow_keyless=allow_keyless)
    say(f"Revoked {name}.")


def _given(**options: object) -> dict[str, Any]:
    """They are checked here too, so that a mistake is named by its flag."""
    from vlplat.protocol.api.validation import validate
    from vlplat.protocol.keys import KeyLimits

    given = {name: value for name, value in options.items() if value is not None}
    for flag, field in _FIELDS.items():
        try:
            validate({field: given.get(field)}, KeyLimits)
        except VlplatError as error:
            raise VlplatError(f"--{flag}{error.message.removeprefix(error.param or '')}") from None
    return given


def _print_keys(keys: "Sequence[KeyInfo]") -> None:
    from vlplat.protocol.keys import has_expired

    def row(key: "KeyInfo") -> list[str]:
        counts = (f"{count:,}" if count else "-" for count in (key.rpm, key.tpm, key.concurrency))
        expiry = f"{datetime.fromtimestamp(key.expires_at):%Y-%m-%d %H:%M}" if key.expires_at else "-"
        known_by = key.name, key.role, f"...{key.ends_with}", str(date.fromtimestamp(key.created))
        return [*known_by, *counts, ",".join(key.models or "-"), expiry + " (expired)" * has_expired(key)]

    print_table(
        ("NAME", "ROLE", "KEY", "CREATED", "RPM", "TPM", "CONCURRENCY", "MODELS", "EXPIRES"), map(row, keys)
    )


class _StoredKeys:
    """A keyring under the names that a client has."""

    def __init__(self, keyring: "Keyring") -> None:
        self._keyring, self.list_keys, self.revoke_key = keyring, keyring.describe, keyring.revoke

    def create_key(self, name: str, role: "KeyRole", **limits: Any) -> "NewKey":
        from vlplat.protocol.keys import KeyLimits

        return self._keyring.create(name, role, KeyLimits(**limits).changes())

    def update_key(self, name: str, **limits: Any) -> "KeyInfo":
        from vlplat.protocol.keys import KeyLimits

        return self._keyring.update(name, KeyLimits(**limits).changes())


@contextmanager
def _keys() -> "Iterator[Client | _StoredKeys]":
    """The running server's; or, where the endpoint is local and none runs, the home's."""
    from vlplat.cluster.rpc.identity import sole_supervisor
    from vlplat.cluster.supervisor.keyring import Keyring
    from vlplat.cluster.supervisor.store import Store

    with local_server.connect() as client:
        is_stopped = local_server.is_stopped(client)
    if is_stopped:
        with sole_supervisor(), closing(Store(settings.state_database())) as store:
            yield _StoredKeys(Keyring(store))
    else:
        with local_server.connect_as_owner() as client:
            yield client
