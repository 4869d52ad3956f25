"""Getting a checkpoint onto this machine. The transfer runs in a process of its own, so it can be killed."""

import asyncio
import json
import os
from pathlib import Path

from vlplat import system
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.downloader import CONFIG_ONLY, provider_of
from vlplat.models.gguf import is_gguf, projectors_of
from vlplat.models.registry import load_registry
from vlplat.models.transfer import OnProgress
from vlplat.protocol.errors import VlplatError


def stall_seconds() -> float:
    text = os.environ.get("VLPLAT_DOWNLOAD_TIMEOUT", "60")
    try:
        return float(text)
    except ValueError:
        raise VlplatError(f"VLPLAT_DOWNLOAD_TIMEOUT is {text!r}. Set it to a number of seconds.") from None


async def obtain(source: str, on_progress: OnProgress, with_code: bool = False) -> Checkpoint:
    """A folder, or a hub id whose files are all cached, touches no network."""
    if _is_gguf_file(source):
        return Checkpoint(Path(source))
    is_folder, cached_folder = Path(source).is_absolute(), provider_of(source).cached_folder
    folder = Path(source) if is_folder else await asyncio.to_thread(cached_folder, source, with_code)
    checkpoint = Checkpoint(folder or await _download(source, on_progress))
    checkpoint.check_files(load_registry().family_of(checkpoint.config).has_processor)
    return checkpoint


async def obtain_config(source: str) -> Path:
    """A folder that holds at least the checkpoint's config. No weight is fetched."""
    if _is_gguf_file(source):
        return Path(source)
    cached_config = provider_of(source).cached_config
    folder = Path(source) if Path(source).is_absolute() else await asyncio.to_thread(cached_config, source)
    folder = folder or await _download(source, lambda *_: None, CONFIG_ONLY)
    Checkpoint(folder).config  # noqa: B018 (it raises where there is none)
    return folder


async def needs_download(source: str) -> bool:
    cached_folder = provider_of(source).cached_folder
    return not Path(source).is_absolute() and await asyncio.to_thread(cached_folder, source) is None


def _is_gguf_file(source: str) -> bool:
    """It stands in for a folder. This raises where it, or its projector, is absent."""
    return Path(source).is_absolute() and is_gguf(source) and bool(projectors_of(Path(source)))


async def _download(source: str, on_progress: OnProgress, *flags: str) -> Path:
    patience = stall_seconds()
    command = system.python_module("vlplat.models.downloader", source, *flags)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    assert process.stdout
    try:
        while line := await asyncio.wait_for(process.stdout.readline(), patience):
            report = json.loads(line)
            if "folder" in report:
                return Path(report["folder"])
            if "error" in report:
                raise VlplatError(report["error"], 400, "download_failed")
            on_progress(report["done"], report["total"])
        problem = f"{system.describe_exit(await process.wait())}. Try again."
    except TimeoutError:
        problem = (
            f"stalled: nothing arrived for {patience:g} s. Check the network and any proxy, set "
            f"{provider_of(source).MIRROR_VARIABLE} to a mirror, or raise VLPLAT_DOWNLOAD_TIMEOUT; then try "
            "again: what arrived is kept."
        )
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()
    raise VlplatError(f"The download of {source} {problem}", 400, "download_failed")
