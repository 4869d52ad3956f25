"""Fetching files over HTTP into partial files, which a later process can continue."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import httpx

from vlplat.protocol.errors import VlplatError

logger = logging.getLogger(__name__)

OnProgress = Callable[[int, int], None]  # bytes done, bytes in all

FILES_AT_ONCE = 8
_RETRY_WAITS = (0.5, 1, 2, 4)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size: int
    sha256: str | None
    target: Path  # exists only once it is whole and checked
    partial: Path  # named for the content, so that two versions of a file are never joined

    def bytes_held(self) -> int:
        if self.target.is_file():
            return self.size
        return self.partial.stat().st_size if self.partial.is_file() else 0


class _CutShortError(Exception):
    """An answer ended in good order, but before the file did."""


def http_client(endpoint: str, headers: Mapping[str, str]) -> httpx.Client:
    """`headers` hold the token, so they go to `endpoint` and to no other host that it redirects to."""
    own = httpx.URL(endpoint)

    def sign(request: httpx.Request) -> None:
        if (request.url.scheme, request.url.netloc) == (own.scheme, own.netloc):
            request.headers.update(headers)
        else:
            for name in headers:
                request.headers.pop(name, None)

    trust = httpx.create_ssl_context()
    trust.load_default_certs()  # a company proxy's certificate is in the system's store
    # No timeout: the parent process decides when a download has stalled.
    return httpx.Client(event_hooks={"request": [sign]}, follow_redirects=True, timeout=None, verify=trust)


class Transfer:
    """Reports progress only while bytes arrive or are checked, so silence means a stall."""

    def __init__(self, http: httpx.Client, files: Iterable[RemoteFile], on_progress: OnProgress) -> None:
        self._http, self._on_progress = http, on_progress
        self._files = {file.name: file for file in files}
        sizes = {file.target: file.size for file in self._files.values()}
        self._total = sum(sizes.values())
        self._held = {file.target: min(file.size, file.bytes_held()) for file in self._files.values()}
        self._lock, self._reported_at = threading.Lock(), 0.0
        self._report()

    def fetch(self, names: Iterable[str]) -> None:
        # In the hub's cache, files of the same content share a target.
        files = {self._files[name].target: self._files[name] for name in names}
        pool = ThreadPoolExecutor(FILES_AT_ONCE)
        try:
            for future in as_completed([pool.submit(self._fetch, file) for file in files.values()]):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # a failure does not wait for the other shards
        self._report()

    def _fetch(self, file: RemoteFile) -> None:
        if file.target.is_file():
            return
        file.partial.parent.mkdir(parents=True, exist_ok=True)
        was_begun = file.bytes_held() > 0
        fault = self._fill_and_check(file)
        if fault and was_begun:
            logger.warning("The partial %s was corrupt (%s). Discarded it; starting again.", file.name, fault)
            fault = self._fill_and_check(file)
        if fault:
            raise VlplatError(
                f"{file.name} arrived corrupt ({fault}) and was discarded. Try again; if that fails too, "
                "check the disk and any proxy or mirror."
            )
        file.partial.replace(file.target)

    def _fill_and_check(self, file: RemoteFile) -> str | None:
        """Returns what is wrong with the partial file, if anything, having deleted it."""
        file.partial.touch()
        self._fill(file)
        if (size := file.bytes_held()) != file.size:
            fault = f"{size:,} bytes where {file.size:,} are listed"
        elif file.sha256 and self._sha256(file) != file.sha256.lower():
            fault = "its SHA-256 is not the listed one"
        else:
            return None
        file.partial.unlink()
        return fault

    def _fill(self, file: RemoteFile) -> None:
        waits, furthest = list(_RETRY_WAITS), file.bytes_held()
        while file.bytes_held() < file.size:
            try:
                self._request_rest(file)
            except (httpx.TransportError, httpx.HTTPStatusError, _CutShortError) as error:
                cause = f"{type(error).__name__}: {error}"
                if isinstance(error, httpx.HTTPStatusError):
                    if error.response.status_code not in _PASSING_STATUSES:
                        raise
                    cause = f"HTTP {error.response.status_code}"  # its own text holds a signed URL
                if (held := file.bytes_held()) > furthest:  # a poor line may drop often and still get there
                    waits, furthest = list(_RETRY_WAITS), held
                where = f"The transfer of {file.name} broke off at {held:,} of {file.size:,} bytes ({cause})"
                if not waits:
                    raise VlplatError(
                        f"{where}, and {len(_RETRY_WAITS)} more tries got no further. Check the network and "
                        "any proxy, then try again: what arrived is kept."
                    ) from error
                logger.warning("%s. Trying again.", where)
                time.sleep(waits.pop(0))

    def _request_rest(self, file: RemoteFile) -> None:
        held = file.bytes_held()
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={held}-"} if held else {})
        with self._http.stream("GET", file.url, headers=headers) as response:
            response.raise_for_status()
            position = _first_byte(response, file, held)
            if position < held:
                logger.warning("The server cannot resume %s, so it starts again.", file.name)
            with file.partial.open("ab") as output:
                output.truncate(position)
                for chunk in response.iter_bytes():
                    position += output.write(chunk)
                    output.flush()  # the process may be killed at any moment
                    self._note(file, position)
                    if position > file.size:
                        break
        if position < file.size:
            raise _CutShortError("the answer ended early")

    def _sha256(self, file: RemoteFile) -> str:
        digest = hashlib.sha256()
        with file.partial.open("rb") as content:
            while block := content.read(2**22):
                digest.update(block)
                self._note(file, file.size)  # on a slow disk, checking a shard would look like a stall
        return digest.hexdigest()

    def _note(self, file: RemoteFile, held: int) -> None:
        self._held[file.target] = min(held, file.size)
        if time.monotonic() - self._reported_at > 0.1:
            self._report()

    def _report(self) -> None:
        with self._lock:
            self._reported_at = time.monotonic()
            self._on_progress(sum(self._held.values()), self._total)


def _first_byte(response: httpx.Response, file: RemoteFile, asked: int) -> int:
    """Where in the file the answer begins. A proxy's login page, say, must not reach the partial file."""
    start, size = 0, response.headers.get("Content-Length", "*")
    if part := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", "")):
        start, size = int(part[1]), part[2]
    elif "Content-Encoding" in response.headers:  # the length is then not the file's
        size = "*"
    if start > asked or size not in ("*", str(file.size)):
        raise VlplatError(
            f"Asked for {file.name} ({file.size:,} bytes) from byte {asked:,}, the server offered a file of "
            f"{size} bytes from byte {start:,}. Check any proxy or mirror, then try again."
        )
    return start
