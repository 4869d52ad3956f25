"""ModelScope, and the folders under VLPLAT_HOME that hold its checkpoints."""

import json
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from vlplat.models.checkpoint import Checkpoint
from vlplat.models.hub import selection
from vlplat.models.hub.repository import (
    OTHERWISE,
    HubRef,
    RemoteFile,
    Repository,
    Snapshot,
    download_error,
    first_bytes,
    size_of,
)
from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

_BRANCH = "master"
_LISTING = ".vlplat/files.json"  # each file's size and sha256, to tell offline whether all are here
_ORIGIN = ".vlplat/origin.json"  # the revision that was asked for, and its commit


def store() -> Path:
    return settings.home() / "models/modelscope"


class ModelScope(Repository):
    """A model's first download goes to `owner/name`, and any other commit to `owner/name@commit`."""

    store_variable = "VLPLAT_HOME"

    def __init__(self, ref: HubRef) -> None:
        super().__init__(ref)
        self._first = store() / ref.repo_id
        self._revision = ref.revision or _BRANCH

    def cached(self, with_code: bool = False) -> Snapshot | None:
        others = sorted(self._first.parent.glob(f"{self._first.name}@*"), key=lambda p: -p.stat().st_mtime)
        for folder in (self._first, *others):
            origin = Checkpoint(folder).optional_json(_ORIGIN)
            if self._is_wanted(origin) and (snapshot := self._complete_in(folder, origin.get("commit"))):
                return snapshot
        return None

    def lock_file(self) -> Path:
        return self._first / ".vlplat/lock"

    def connect(self, timeout: float) -> None:
        if constants.HF_HUB_OFFLINE:
            message = f"{self.ref.source} is not downloaded, and HF_HUB_OFFLINE is set. Unset it, {OTHERWISE}"
            raise download_error(message)
        for name in ("MODELSCOPE_DOWNLOAD_TIMEOUT", "MODELSCOPE_API_TIMEOUT"):  # it reads them on import
            os.environ[name] = str(max(1, round(timeout)))
        os.environ["TQDM_DISABLE"] = "1"
        # Left on, it asks a cloud's metadata service where this machine is.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        if domain := os.environ.pop("MODELSCOPE_DOMAIN", ""):  # the earlier name, which the client warns of
            os.environ.setdefault("MODELSCOPE_ENDPOINT", domain if "://" in domain else f"https://{domain}")
        try:
            from modelscope_hub import HubApi
        except ModuleNotFoundError as error:
            raise download_error(
                f"{self.ref.source} needs ModelScope's client ({error}). Install vlplat with its modelscope "
                "extra, or run: pip install modelscope-hub"
            ) from error
        self._api = HubApi()

    def resolve(self) -> list[RemoteFile]:
        self.commit, files = self._list()
        if self.ref.commit and self.commit != self.ref.commit:  # the branch has moved since the launch
            self._revision = self.ref.commit
            self.commit, files = self.ref.commit, self._list()[1]
        listing = {file.name: {"size": file.size, "sha256": file.sha256} for file in files}
        self.folder = self._choose_folder()
        # Files of another version go first, so that a folder never mixes two.
        for name, held in Checkpoint(self.folder).optional_json(_LISTING).items():
            if held != listing.get(name) or size_of(self.folder / name) != held["size"]:
                (self.folder / name).unlink(missing_ok=True)
        self._write(_LISTING, listing)
        self._write(_ORIGIN, {"revision": self.ref.revision or _BRANCH, "commit": self.commit})
        return files

    def fetch_metadata(self, files: Sequence[RemoteFile]) -> None:
        for file in files:
            self.fetch_weights(file)

    def fetch_weights(self, file: RemoteFile) -> None:
        if not (self.folder / file.name).is_file():
            self._api.download_file(
                self.ref.repo_id,
                "model",
                file.name,
                revision=self._revision,
                local_dir=self.folder,
                cache_dir=self.folder / ".vlplat",  # for its locks
                expected_sha256=file.sha256,
                file_size=file.size,
            )

    def read_start(self, file: RemoteFile, count: int) -> bytes:
        headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        response = self._api.legacy.download_stream(
            self.ref.repo_id, "model", file.name, self._revision, headers
        )
        with closing(response):
            return first_bytes(response.iter_content(2**16), count)

    def bytes_held(self, file: RemoteFile) -> int:
        return max(size_of(self.folder / f"{file.name}{ending}") for ending in ("", ".incomplete"))

    def retry_after(self, error: Exception) -> float | None:
        from requests import RequestException

        is_transient = getattr(error, "retryable", isinstance(error, RequestException | ConnectionError))
        return float(getattr(error, "retry_after", None) or 0) if is_transient else None

    def explain(self, error: Exception) -> str:
        if (status := getattr(error, "status_code", None)) and self.retry_after(error) is None:
            return self._refusal(f"HTTP {status}").message
        cause = "".join(str(error).splitlines()[:1])
        return (
            f"The download of {self.ref.source} failed ({type(error).__name__}: {cause}). Check the network, "
            f"the disk and MODELSCOPE_ENDPOINT, and try again: what arrived is kept."
        )

    def _is_wanted(self, origin: dict[str, Any]) -> bool:
        if self.ref.commit or self._revision == origin.get("commit"):
            return (self.ref.commit or self._revision) == origin.get("commit")
        may_have_moved = self.ref.revision and not constants.HF_HUB_OFFLINE
        return not may_have_moved and self._revision == origin.get("revision", _BRANCH)

    def _complete_in(self, folder: Path, commit: str | None) -> Snapshot | None:
        listing = Checkpoint(folder).optional_json(_LISTING)
        snapshot = self._if_complete(folder, commit, listing, bool(listing))
        needed = selection.metadata_files(listing) if snapshot and snapshot.path == folder else []
        checked = {*needed, *(name for name in listing if (folder / name).is_file())}
        return snapshot if all(size_of(folder / name) == listing[name]["size"] for name in checked) else None

    def _choose_folder(self) -> Path:
        """Weights that are here may be in use, so another commit never replaces them."""
        origin = Checkpoint(self._first).optional_json(_ORIGIN)
        listed = Checkpoint(self._first).optional_json(_LISTING)
        weights = set(listed) - set(selection.metadata_files(listed))
        has_weights = any((self._first / name).is_file() for name in weights)
        is_free = not has_weights or not (origin or self.ref.revision)
        is_same = origin and origin["commit"] == self.commit
        other = self._first.with_name(f"{self._first.name}@{self.commit}")
        return self._first if is_same or (is_free and not other.is_dir()) else other

    def _list(self) -> tuple[str | None, list[RemoteFile]]:
        """The API names no commit for a branch, but it does name each file's last one."""
        entries = self._api.legacy.list_repo_files(self.ref.repo_id, "model", self._revision)
        if not (entries := [entry for entry in entries if entry["Type"] != "tree"]):
            raise self._refusal("it listed no files")  # a refusal can come under HTTP 200
        commit = max(entries, key=lambda entry: entry.get("CommittedDate") or 0).get("Revision")
        if commit and not commit.isalnum():
            raise ValueError(f"the hub gave the commit {commit!r}")
        return commit, [RemoteFile(e["Path"], int(e["Size"]), e.get("Sha256") or None) for e in entries]

    def _refusal(self, reason: str) -> VlplatError:
        return download_error(
            f"ModelScope refused {self.ref.source} ({reason}). Check the name, which may differ from the one "
            f"on Hugging Face, and any --revision; set MODELSCOPE_API_TOKEN if it is private, {OTHERWISE}"
        )

    def _write(self, name: str, content: dict[str, Any]) -> None:
        (draft := (self.folder / name).with_suffix(".draft")).parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(content))
        draft.replace(self.folder / name)
