"""`vlplat models`, `pull` and `rm`. None needs a server, and `pull` is always about this machine."""

import asyncio
from collections.abc import Collection
from typing import Any

from vlplat.cli import local_server
from vlplat.cli.launch import progress_display
from vlplat.cli.terminal import naming_flags, print_json, print_table, say
from vlplat.client.errors import AccessError
from vlplat.client.launching import model_ref
from vlplat.cluster.supervisor.downloads import DownloadManager, stored_claims
from vlplat.cluster.worker.inventory import take_inventory
from vlplat.models.hub.obtain import obtain_parts
from vlplat.models.hub.repository import HubRef
from vlplat.models.registry import MODELSCOPE, load_registry
from vlplat.protocol.api.downloads import Download, Downloads
from vlplat.protocol.api.validation import validate
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions, Progress
from vlplat.protocol.sizes import format_size

_SHARED = "Hugging Face's cache is shared with other programs"


def show_catalogue(as_json: bool, is_local: bool) -> None:
    inventory = take_inventory()
    for problem in inventory.problems:
        say(problem)
    found, whole = (None if is_local else _ask_server()) or (_on_this_machine(), inventory.downloaded)
    downloads = {download.source: download for download in found.downloads}
    entries: list[dict[str, Any]] = [
        {name: value for name, value in vars(entry).items() if name != "reading"} | {"family": family.name}
        for family, entry in load_registry().catalogue
    ]
    others = sorted(downloads.keys() - {entry["hub_id"] for entry in entries})
    entries += [{"ref": source, "hub_id": source, "alias": None, "family": None} for source in others]
    whole = {*whole, *(source for source in others if not downloads[source].partial)}
    if as_json:
        here = {*inventory.downloaded, *(source for source in others if source in whole)}
        print_json(
            [_as_json(entry, entry["hub_id"] in here, downloads.get(entry["hub_id"])) for entry in entries]
        )
    else:
        rows = (_as_row(entry, entry["hub_id"] in whole, downloads.get(entry["hub_id"])) for entry in entries)
        print_table(("REF", "ALIAS", "HUB ID", "DOWNLOADED", "DISK", "USED BY"), rows)
        if downloads:
            total = format_size(sum(download.size_bytes for download in found.downloads))
            say(f"The downloads take {total}; `vlplat rm REF` deletes one. {_SHARED}: theirs show too.")
    if found.unreachable:
        say(f"These workers did not answer, and are left out: {', '.join(found.unreachable)}.")


def remove(ref: str, is_local: bool, as_json: bool) -> None:
    with local_server.connect() as client:
        if is_local or local_server.is_stopped(client):
            deleted = asyncio.run(DownloadManager.of_this_machine(stored_claims()).delete(model_ref(ref)))
        else:
            deleted = client.delete_download(model_ref(ref))
    if as_json:
        print_json(deleted.model_dump())
    elif deleted.workers:
        where = ", ".join(deleted.workers)
        print(f"Deleted {deleted.source} on {where}, which freed {format_size(deleted.freed_bytes)}.")
        if not deleted.source.startswith(MODELSCOPE):
            say(f"{_SHARED}. Any that use this model will download it again.")
    if deleted.unreachable:
        raise VlplatError(
            f"These workers did not answer, so any copy there remains: {', '.join(deleted.unreachable)}. "
            "Run this again once they are back."
        )


def pull(ref: str, revision: str | None) -> None:
    with naming_flags():
        options = validate({"revision": revision}, LaunchOptions)
    source = load_registry().resolve(model_ref(ref))
    with progress_display(source.default_name) as show:

        def on_progress(done: int, total: int) -> None:
            show(Progress(stage="downloading", downloaded_bytes=done, total_bytes=total))

        gathered = asyncio.run(obtain_parts(HubRef(source.location, revision), options, on_progress))
    print(gathered.named.path)


def _ask_server() -> tuple[Downloads, Collection[str]] | None:
    """Its workers' downloads, and the catalogue's hub ids that are whole there."""
    with local_server.connect() as client:
        try:
            if local_server.is_stopped(client):
                return None
            return client.downloads(), [own.hub_id for own in client.catalogue().models if own.downloaded]
        except VlplatError as error:
            why = "It shows its downloads only to an admin key." if isinstance(error, AccessError) else error
            say(
                f"These are this machine's downloads, and not those of the server at {client.endpoint}. {why}"
            )
            return None


def _on_this_machine() -> Downloads:
    try:
        launched = stored_claims()
    except VlplatError as error:
        say(error.message)
        launched = []
    return asyncio.run(DownloadManager.of_this_machine(launched).describe())


def _as_json(entry: dict[str, Any], is_here: bool, download: Download | None) -> dict[str, Any]:
    nothing = {"size_bytes": 0, "workers": [], "used_by": []}
    return (
        entry | {"downloaded": is_here} | (download.model_dump(include=set(nothing)) if download else nothing)
    )


def _as_row(entry: dict[str, Any], is_whole: bool, download: Download | None) -> list[str]:
    names = [entry["ref"], entry["alias"] or "", entry["hub_id"]]
    if download is None:
        return [*names, "", "", ""]
    return [
        *names,
        "yes" if is_whole else "partly",
        format_size(download.size_bytes),
        ", ".join(download.used_by),
    ]
