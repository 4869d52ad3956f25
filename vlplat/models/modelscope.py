"""ModelScope as a source, and the folders under VLPLAT_HOME that hold its checkpoints."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import constants

from vlplat.models.checkpoint import Checkpoint
from vlplat.models.registry import MODELSCOPE, load_registry
from vlplat.models.transfer import OnProgress, RemoteFile, Transfer, http_client
from vlplat.models.wanted_files import wanted_files
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

MIRROR_VARIABLE = "MODELSCOPE_DOMAIN"

_BRANCH = "master"
_RECORD = ".vlplat/files.json"  # the wanted files as last listed, to tell offline whether all are here
_PARTIALS = ".vlplat/partial"
_OTHERWISE = "or launch a folder that holds the checkpoint."

_Listing = dict[str, dict[str, Any]]  # each file's size and sha256, by name


def cached_config(source: str) -> Path | None:
    """The folder, if it holds a config."""
    folder = _folder(source)
    return folder if (folder / "config.json").is_file() else None


def cached_folder(source: str, with_code: bool = False) -> Path | None:
    """The folder, if it holds all that a launch needs. The record always includes the code."""
    if (folder := cached_config(source)) is None:
        return None
    checkpoint = Checkpoint(folder)
    record = checkpoint.optional_json(_RECORD)
    if not all(_has_size(folder / name, listed["size"]) for name, listed in record.items()):
        return None
    has_processor = load_registry().family_of(checkpoint.config).has_processor
    return None if checkpoint.missing_files(has_processor) else folder


def lock_file(source: str) -> Path:
    return _folder(source) / ".vlplat/lock"


def download(source: str, config_only: bool, on_progress: OnProgress) -> Path:
    if constants.HF_HUB_OFFLINE:
        raise VlplatError(f"{source} is not downloaded, and HF_HUB_OFFLINE is set. Unset it, {_OTHERWISE}")
    folder, repository = (
        _folder(source),
        f"{_endpoint()}/api/v1/models/{source.removeprefix(MODELSCOPE)}/repo",
    )
    token = os.environ.get("MODELSCOPE_API_TOKEN", "").strip()
    http = http_client(_endpoint(), {"Cookie": f"m_session_id={token}"} if token else {})
    listing = _list_files(http, source, repository)
    _record(folder, {name: listing[name] for stage in wanted_files(source, listing, False) for name in stage})

    def remote(name: str) -> RemoteFile:
        url = httpx.URL(repository, params={"Revision": _BRANCH, "FilePath": name})
        key = hashlib.sha256(json.dumps([name, listing[name]]).encode()).hexdigest()
        size, sha256 = listing[name]["size"], listing[name]["sha256"]
        return RemoteFile(name, str(url), size, sha256, folder / name, folder / _PARTIALS / key)

    stages = wanted_files(source, listing, config_only)
    transfer = Transfer(http, [remote(name) for stage in stages for name in stage], on_progress)
    for stage in stages:
        transfer.fetch(stage)
    if not config_only and (folder / _PARTIALS).is_dir():  # what is left is of earlier versions
        shutil.rmtree(folder / _PARTIALS)
    return folder


def explain(source: str, error: BaseException) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return _refusal(source, f"HTTP {error.response.status_code}")
    return (
        f"The download of {source} from {_endpoint()} failed ({type(error).__name__}: {error}). "
        f"Check the network, the disk and MODELSCOPE_DOMAIN, {_OTHERWISE}"
    )


def _refusal(source: str, reason: str) -> str:
    return (
        f"{_endpoint()} refused {source} ({reason}). Check the name, which may differ from the one on "
        f"Hugging Face, set MODELSCOPE_API_TOKEN if the model is private, {_OTHERWISE}"
    )


def _endpoint() -> str:
    domain = (os.environ.get("MODELSCOPE_DOMAIN") or "www.modelscope.cn").rstrip("/")
    return domain if "://" in domain else f"https://{domain}"


def _folder(source: str) -> Path:
    return settings.home() / "models/modelscope" / source.removeprefix(MODELSCOPE)


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _list_files(http: httpx.Client, source: str, repository: str) -> _Listing:
    """The files at the top of the repository."""
    response = http.get(f"{repository}/files", params={"Revision": _BRANCH, "Recursive": "False"})
    answer = response.raise_for_status().json()
    if answer["Code"] != 200:  # a refusal can come under HTTP 200
        raise VlplatError(_refusal(source, answer["Message"]))
    listing = {}
    for file in answer["Data"]["Files"]:
        name = file["Path"]
        if "\\" in name or {"", ".", ".."} & set(name.split("/")):
            raise VlplatError(
                f"{_endpoint()} lists {name!r} in {source}, which is not a name inside its folder. "
                f"Check MODELSCOPE_DOMAIN, {_OTHERWISE}"
            )
        if file["Type"] != "tree" and "/" not in name:
            listing[name] = {"size": int(file["Size"]), "sha256": file.get("Sha256") or None}
    return listing


def _record(folder: Path, wanted: _Listing) -> None:
    """Files that differ from the listing go first, so that the folder never mixes two versions."""
    earlier = Checkpoint(folder).optional_json(_RECORD)
    for name, held in (wanted | earlier).items():
        if held != wanted.get(name) or not _has_size(folder / name, held["size"]):
            (folder / name).unlink(missing_ok=True)
    draft = (folder / _RECORD).with_suffix(".draft")
    draft.write_text(json.dumps(wanted))
    draft.replace(folder / _RECORD)
