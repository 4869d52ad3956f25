"""The Hugging Face hub, and the cache that transformers and other tools share."""

import glob
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_download,
    hf_hub_url,
    set_client_factory,
    snapshot_download,
)
from huggingface_hub.file_download import (
    REGEX_COMMIT_HASH,
    are_symlinks_supported,
    http_get,
    repo_folder_name,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)
from huggingface_hub.utils._http import default_client_factory
from huggingface_hub.utils.tqdm import disable_progress_bars

from vlplat.models.checkpoint import Checkpoint
from vlplat.models.hub import selection
from vlplat.models.hub.repository import (
    OTHERWISE,
    RETRIED_STATUSES,
    HubRef,
    RemoteFile,
    Repository,
    Snapshot,
    first_bytes,
    size_of,
)
from vlplat.protocol.errors import VlplatError


class HuggingFace(Repository):
    store_variable = "HF_HOME"

    def __init__(self, ref: HubRef) -> None:
        super().__init__(ref)
        try:
            name = repo_folder_name(repo_id=ref.repo_id, repo_type="model")
        except errors.HFValidationError as error:
            raise VlplatError(f"{ref.repo_id!r} is not a hub id: {error}", 400, "unknown_model") from error
        self._store = Path(constants.HF_HUB_CACHE, name)
        self._revision = ref.commit or ref.revision or constants.DEFAULT_REVISION
        self._is_commit = bool(REGEX_COMMIT_HASH.fullmatch(self._revision))

    def cached(self, with_code: bool = False) -> Snapshot | None:
        if self._is_commit:
            commit = self._revision
        elif self.ref.revision and not constants.HF_HUB_OFFLINE:
            return None  # a branch that the user names may have moved
        elif (pointer := self._store / "refs" / self._revision).is_file():
            commit = pointer.read_text().strip()
        else:
            return None
        folder = self._store / "snapshots" / commit
        try:
            names = [file.path for file in get_cached_repo_tree(self.ref.repo_id, revision=commit)]
            are_all = True
        except errors.CachedRepoTreeNotFoundError:  # another tool fetched the files one by one
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            are_all = False
        snapshot = self._if_complete(folder, commit, names, are_all)
        # Another tool may also have left out what only some launches need.
        if snapshot and snapshot.path == folder and (with_code or not Checkpoint(folder).template_file()):
            metadata = selection.metadata_files(names, with_code)
            return snapshot if all((folder / name).is_file() for name in metadata) else None
        return snapshot

    def lock_file(self) -> Path:
        return Path(constants.HF_HUB_CACHE, ".locks", f"vlplat--{self.ref.repo_id.replace('/', '--')}.lock")

    def connect(self, timeout: float) -> None:
        def set_timeout(request: Any) -> None:
            request.extensions["timeout"] = httpx.Timeout(timeout).as_dict()

        def make_client() -> Any:
            client = default_client_factory()
            client.event_hooks["request"].append(set_timeout)  # the client gives its API calls none
            return client

        set_client_factory(make_client)
        disable_progress_bars()
        constants.DOWNLOAD_CHUNK_SIZE = 2**16  # a dropped connection loses the chunk, which is 10 MiB as set

    def resolve(self) -> list[RemoteFile]:
        api, repo_id = HfApi(), self.ref.repo_id
        self.commit = (
            self._revision if self._is_commit else api.model_info(repo_id, revision=self._revision).sha
        )
        if not REGEX_COMMIT_HASH.fullmatch(self.commit or ""):
            raise ValueError(f"the hub gave the commit {self.commit!r}")
        self.folder = self._store / "snapshots" / str(self.commit)
        return [
            RemoteFile(file.path, file.size, file.lfs.sha256 if file.lfs else None, file.blob_id)
            for file in api.list_repo_tree(repo_id, revision=self.commit, recursive=True)
            if isinstance(file, RepoFile)
        ]

    def fetch_metadata(self, files: Sequence[RemoteFile]) -> None:
        """It also caches the listing, which `cached` reads."""
        patterns = [glob.escape(file.name) for file in files]
        snapshot_download(
            self.ref.repo_id, revision=self.commit, allow_patterns=patterns or [".gitattributes"]
        )

    def fetch_weights(self, file: RemoteFile) -> None:
        """`hf_hub_download` starts a file again in each process, so its `http_get` gets our partial one."""
        target, blob = self.folder / file.name, self._blob(file)
        if target.is_file():
            return
        if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:  # only Xet serves those
            hf_hub_download(self.ref.repo_id, file.name, revision=self.commit)
            return
        for folder in (target.parent, blob.parent):
            folder.mkdir(parents=True, exist_ok=True)
        if not blob.is_file():
            self._download(file, blob.with_name(f"{blob.name}.vlplat.incomplete")).replace(blob)
        target.unlink(missing_ok=True)  # a link to a deleted blob
        if are_symlinks_supported(constants.HF_HUB_CACHE):
            target.symlink_to(os.path.relpath(blob, target.parent))
        else:  # as on most Windows machines. A copy would take twice the disk.
            blob.replace(target)

    def read_start(self, file: RemoteFile, count: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", self._url(file), headers=headers) as response:
            hf_raise_for_status(response)
            return first_bytes(response.iter_bytes(), count)

    def bytes_held(self, file: RemoteFile) -> int:
        blob = self._blob(file)
        partials = blob.parent.glob(f"{blob.name}*.incomplete")
        return max(map(size_of, (self.folder / file.name, blob, *partials)))

    def finish(self) -> None:
        """The branch moves only now, so that a download that fails leaves the earlier one in use."""
        name = self.ref.revision or constants.DEFAULT_REVISION
        has_own_main = not self.ref.revision and HuggingFace(replace(self.ref, commit=None)).cached(True)
        if name != self.commit and (self.ref.is_newest or not has_own_main):
            (pointer := self._store / "refs" / name).parent.mkdir(parents=True, exist_ok=True)
            pointer.write_text(str(self.commit))

    def retry_after(self, error: Exception) -> float | None:
        error = _root_cause(error)
        if isinstance(error, errors.HfHubHTTPError):
            if error.response.status_code not in RETRIED_STATUSES:
                return None
            headers = error.response.headers
            if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
                return float(limit.reset_in_seconds)
            return float(asked) if (asked := headers.get("Retry-After", "")).isdecimal() else 0
        # The client's own checks raise an OSError with no number, and it resumes by recursion.
        is_cut = isinstance(error, OSError) and error.errno is None and not constants.HF_HUB_OFFLINE
        return 0 if is_cut or isinstance(error, httpx.TransportError | RecursionError) else None

    def explain(self, error: Exception) -> str:
        error, name = _root_cause(error), self.ref.repo_id
        if constants.HF_HUB_OFFLINE:
            at = f" at {self._revision}" if self.ref.commit or self.ref.revision else ""
            return (
                f"{self.ref.source}{at} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, {OTHERWISE}"
            )
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms on the hub and set HF_TOKEN, {OTHERWISE}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self._revision!r}. Give --revision a branch, a tag or a commit."
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            if status in RETRIED_STATUSES:
                return (
                    f"{constants.ENDPOINT} is too busy for {name} (HTTP {status}). Try again later: what "
                    "arrived is kept. HF_TOKEN raises the hub's rate limit, and HF_ENDPOINT names a mirror."
                )
            return (
                f"{constants.ENDPOINT} refused {name} (HTTP {status}). Check the name, set HF_TOKEN if the "
                f"model is private or gated, set HF_ENDPOINT to a mirror, {OTHERWISE}"
            )
        if isinstance(error, httpx.TimeoutException):
            return (
                f"The download of {name} from {constants.ENDPOINT} stalled on every try. Check the network "
                "and any proxy, set HF_ENDPOINT to a mirror, or raise VLPLAT_DOWNLOAD_TIMEOUT; then try "
                "again: what arrived is kept."
            )
        return (
            f"The download of {name} from {constants.ENDPOINT} failed ({type(error).__name__}: {error}). "
            f"Check the network and the disk, set HF_ENDPOINT to a mirror, {OTHERWISE}"
        )

    def _url(self, file: RemoteFile) -> str:
        return hf_hub_url(self.ref.repo_id, file.name, revision=self.commit)

    def _blob(self, file: RemoteFile) -> Path:
        return self._store / "blobs" / (file.sha256 or file.git_id)

    def _download(self, file: RemoteFile, partial: Path) -> Path:
        if size_of(partial) > file.size:
            partial.unlink()
        with partial.open("ab", buffering=2**13) as output:  # less than a chunk, so a kill loses none
            http_get(
                self._url(file),
                output,
                resume_size=output.tell(),
                headers=build_hf_headers() | {"Accept-Encoding": "identity"},
                expected_size=file.size,
                displayed_filename=file.name,
            )
        with partial.open("rb") as content:
            is_intact = not file.sha256 or hashlib.file_digest(content, "sha256").hexdigest() == file.sha256
        if not is_intact:
            partial.unlink()
            raise OSError(f"{file.name} does not have the SHA-256 that is listed, and was discarded")
        return partial


def _root_cause(error: Exception) -> Exception:
    while isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error
