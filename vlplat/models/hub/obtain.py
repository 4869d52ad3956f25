"""From a source to its files on this machine. A hub is asked by another process, which can be killed."""

import asyncio
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from vlplat import system
from vlplat.models.hub import downloader
from vlplat.models.hub.gather import Gathered, check_whole, gather
from vlplat.models.hub.repository import HubRef, Snapshot, download_error
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions

OnProgress = Callable[[int, int], None]  # bytes done, bytes in all


def find_local(ref: HubRef, with_code: bool = False) -> Snapshot | None:
    """A path, or a hub's model whose files are all on disk. It touches no network."""
    if not Path(ref.source).is_absolute():
        return downloader.repository_of(ref).cached(with_code)
    if ref.revision:
        message = f"--revision is for a model on a hub, and {ref.source} is on this machine. Leave it out."
        raise VlplatError(message, param="revision")
    return Snapshot(Path(ref.source))


async def obtain(ref: HubRef, on_progress: OnProgress, with_code: bool = False) -> Snapshot:
    local = await asyncio.to_thread(find_local, ref, with_code)
    return local or await _ask_hub(downloader.DOWNLOAD, ref, on_progress)


async def obtain_parts(
    ref: HubRef, options: LaunchOptions, on_progress: OnProgress, pinned: Mapping[str, str] | None = None
) -> Gathered:
    fetch = partial(obtain, on_progress=on_progress, with_code=options.trust_remote_code)
    gathered = await gather(ref, options, fetch, pinned)
    await asyncio.to_thread(check_whole, gathered.parts)
    return gathered


async def obtain_preview(ref: HubRef) -> Snapshot:
    """See `preview`. No weight is fetched."""
    return await _ask_hub(downloader.PREVIEW, ref, lambda *_: None)


async def find_newest(
    ref: HubRef, local: Snapshot | None, running: str | None, note: Callable[[str], None]
) -> Snapshot:
    """What is on disk, or a preview where the hub has moved on. `running` is the commit that is served."""
    if local and (
        ref.commit or Path(ref.source).is_absolute() or (local.commit and ref.revision == local.commit)
    ):
        return local
    try:
        newest = await obtain_preview(ref)
    except VlplatError as error:
        if running and not ref.commit:  # this machine's branch may be behind what runs, or unknown
            local = await asyncio.to_thread(find_local, replace(ref, commit=running))
        if local is None:
            raise
        note(f"The hub could not be asked for a newer {ref.source}, so the downloaded one is used. {error}")
        return local
    return local if local and newest.commit == local.commit else newest


async def _ask_hub(task: str, ref: HubRef, on_progress: OnProgress) -> Snapshot:
    command = system.python_module(downloader.__name__, task, json.dumps(vars(ref)))
    process = await asyncio.create_subprocess_exec(
        *command, env=system.python_environment(), stdout=asyncio.subprocess.PIPE
    )
    assert process.stdout
    try:
        while line := await process.stdout.readline():
            report = json.loads(line)
            if "path" in report:
                return Snapshot(**report | {"path": Path(report["path"])})
            if "error" in report:
                raise VlplatError(*report["error"])
            on_progress(report["done"], report["total"])
        code = await process.wait()
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
    raise download_error(f"The download of {ref.source} {system.describe_exit(code)}. Try again.")
