"""The Hugging Face hub as a source, and its cache."""

import glob
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from vlplat.models.checkpoint import Checkpoint
from vlplat.models.registry import load_registry
from vlplat.models.transfer import FILES_AT_ONCE, OnProgress, RemoteFile, Transfer, http_client
from vlplat.models.wanted_files import CODE, METADATA, wanted_files
from vlplat.protocol.errors import VlplatError

MIRROR_VARIABLE = "HF_ENDPOINT"


def cached_config(hub_id: str) -> Path | None:
    """The cached snapshot, if it holds a config."""
    try:
        config = try_to_load_from_cache(hub_id, "config.json")
    except errors.HFValidationError as error:
        raise VlplatError(f"{hub_id!r} is not a hub id: {error}", 400, "unknown_model") from error
    return Path(config).parent if isinstance(config, str) else None


def cached_folder(hub_id: str, with_code: bool = False) -> Path | None:
    """The cached snapshot, if it holds all that a launch needs."""
    if (folder := cached_config(hub_id)) is None:
        return None
    checkpoint = Checkpoint(folder)
    if checkpoint.missing_files(load_registry().family_of(checkpoint.config).has_processor):
        return None
    if with_code or not checkpoint.has_chat_template():  # the download that brings those may be cut short
        wanted = METADATA + CODE * with_code
        try:
            snapshot_download(hub_id, local_files_only=True, allow_patterns=wanted, ignore_patterns="*/*")
        except (errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError):
            return None
    return checkpoint.folder


def lock_file(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, ".locks", f"vlplat--{hub_id.replace('/', '--')}.lock")


def download(hub_id: str, config_only: bool, on_progress: OnProgress) -> Path:
    """The hub's client never returns to a partial file. So the blobs are fetched here, and it links them."""
    disable_progress_bars()
    api = HfApi()
    revision = api.resolve_revision(hub_id)  # once, since the branch may move during a long download
    tree = api.list_repo_tree(hub_id, revision=revision.resolved)
    listing = {file.path: file for file in tree if isinstance(file, RepoFile)}
    stages = wanted_files(hub_id, listing, config_only)
    wanted = [listing[name] for stage in stages for name in stage]
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        files = list(pool.map(lambda file: _locate(hub_id, revision.resolved, file), wanted))
    transfer = Transfer(http_client(constants.ENDPOINT, build_hf_headers()), files, on_progress)
    for stage in stages:
        transfer.fetch(stage)
        folder = snapshot_download(hub_id, revision=revision, allow_patterns=list(map(glob.escape, stage)))
    return Path(folder)


def _locate(hub_id: str, commit: str, file: RepoFile) -> RemoteFile:
    url = hf_hub_url(hub_id, file.path, revision=commit)
    if isinstance(cached := try_to_load_from_cache(hub_id, file.path, revision=commit), str):
        target = Path(cached)
    else:  # the client looks for a blob under its ETag, which a mirror need not take from the listing
        etag = get_hf_file_metadata(url, retry_on_errors=True).etag or ""
        if not re.fullmatch(r"\w[\w.-]*", etag):
            raise VlplatError(
                f"{constants.ENDPOINT} gave {file.path} of {hub_id} the ETag {etag!r}, which cannot name a "
                "file in the cache. Check HF_ENDPOINT and any proxy."
            )
        repository = repo_folder_name(repo_id=hub_id, repo_type="model")
        target = Path(constants.HF_HUB_CACHE, repository, "blobs", etag)
    partial = target.with_name(f"{target.name}.vlplat.incomplete")
    return RemoteFile(file.path, url, file.size, file.lfs.sha256 if file.lfs else None, target, partial)


def explain(hub_id: str, error: BaseException) -> str:
    wrappers = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError)
    while isinstance(error, wrappers) and error.__cause__:
        error = error.__cause__
    otherwise = "or launch a folder that holds the checkpoint."
    if constants.HF_HUB_OFFLINE:
        return f"{hub_id} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, {otherwise}"
    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated. Accept its terms on the hub and set HF_TOKEN, {otherwise}"
    if isinstance(error, errors.HfHubHTTPError | httpx.HTTPStatusError):
        return (
            f"{constants.ENDPOINT} refused {hub_id} (HTTP {error.response.status_code}). Check the name, set "
            f"HF_TOKEN if the model is private or gated, set HF_ENDPOINT to a mirror, {otherwise}"
        )
    return (
        f"The download of {hub_id} from {constants.ENDPOINT} failed ({type(error).__name__}: {error}). "
        f"Check the network and the disk, set HF_ENDPOINT to a mirror, {otherwise}"
    )
