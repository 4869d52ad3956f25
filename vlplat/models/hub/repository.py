"""A model's repository on a hub, and what this machine holds of it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlplat.models.adapters.config import AdapterFolder
from vlplat.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from vlplat.models.hub import selection
from vlplat.models.hub.selection import Role as Role
from vlplat.models.registry import MODELSCOPE, load_registry
from vlplat.protocol.errors import VlplatError

OTHERWISE = "or launch a folder that holds the checkpoint."
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class HubRef:
    source: str  # [modelscope:]owner/name[:GGUF quantisation or file]
    revision: str | None = None  # as the user gave it
    commit: str | None = None  # what that stood for when the model was launched
    role: Role = "model"
    is_newest: bool = field(
        default=False, compare=False
    )  # an update chose `commit`, so later launches take it

    @property
    def repo_id(self) -> str:
        return self.source.removeprefix(MODELSCOPE).partition(":")[0]

    @property
    def repository(self) -> str:
        """The source, without its choice of a GGUF file."""
        return self.source.removesuffix(f":{self.gguf_choice}")

    @property
    def gguf_choice(self) -> str:
        return self.source.removeprefix(MODELSCOPE).partition(":")[2]


@dataclass(frozen=True)
class Snapshot:
    path: Path  # a folder, or a GGUF file
    commit: str | None = None
    disk_refusal: str | None = None  # of a preview


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    sha256: str | None = None
    git_id: str = ""

    def __post_init__(self) -> None:
        steps = [*self.name.split("/"), *filter(None, [self.sha256, self.git_id])]
        if any(step in ("", ".", "..") or set(step) & set("/\\") for step in steps) or self.name[1:2] == ":":
            raise download_error(
                f"The hub lists {self.name!r}, which is not a name inside its folder. Check any mirror or "
                f"proxy, {OTHERWISE}"
            )


class Repository(ABC):
    """Only `cached` and `lock_file` work without the network. The rest follow `resolve`."""

    store_variable: str  # that moves the files to another disk
    folder: Path
    commit: str | None

    def __init__(self, ref: HubRef) -> None:
        self.ref = ref

    @abstractmethod
    def cached(self, with_code: bool = False) -> Snapshot | None:
        """What is on disk, if it is all that a launch needs."""

    @abstractmethod
    def lock_file(self) -> Path: ...

    @abstractmethod
    def connect(self, timeout: float) -> None:
        """Sets up the hub's client for this whole process. `timeout` is the silence that ends a request."""

    @abstractmethod
    def resolve(self) -> list[RemoteFile]:
        """Settles `commit` and `folder`, and lists the files."""

    @abstractmethod
    def fetch_metadata(self, files: Sequence[RemoteFile]) -> None: ...

    @abstractmethod
    def fetch_weights(self, file: RemoteFile) -> None:
        """It continues from `bytes_held`, and checks the file before it gives it its name."""

    @abstractmethod
    def read_start(self, file: RemoteFile, count: int) -> bytes: ...

    @abstractmethod
    def bytes_held(self, file: RemoteFile) -> int: ...

    def finish(self) -> None:  # noqa: B027 (most have nothing to do)
        """Once every file is here."""

    @abstractmethod
    def retry_after(self, error: Exception) -> float | None:
        """The seconds that the hub asks for, or 0. None where another try would fail in the same way."""

    @abstractmethod
    def explain(self, error: Exception) -> str: ...

    def _if_complete(
        self, folder: Path, commit: str | None, names: Collection[str], are_all: bool
    ) -> Snapshot | None:
        """`names` are the repository's files, as far as they are known."""
        if self.ref.role == "model" and selection.is_gguf_repository(self.ref.gguf_choice, names):
            try:
                wanted = selection.gguf_files(self.ref.source, self.ref.gguf_choice, names)
            except VlplatError:  # the hub may have what the disk lacks; if not, the download says so
                return None
            is_whole = all((folder / name).is_file() for name in wanted)
            return Snapshot(folder / wanted[0], commit) if is_whole else None
        checkpoint, here = Checkpoint(folder), Checkpoint(folder).names()
        has_metadata = are_all and all((folder / n).is_file() for n in selection.metadata_files(names, False))
        if self.ref.role == "processor":
            is_whole = has_metadata or not checkpoint.missing_processor_files(True, here)
        elif selection.wants_adapter(self.ref.role, names):
            wanted = [ADAPTER_CONFIG, *AdapterFolder(folder).weight_names(names)]
            is_whole = has_metadata and all(name in here for name in wanted)
        elif "config.json" not in here or checkpoint.missing_weight_files():
            is_whole = False
        else:  # a fine-tune's repository may lack its processor
            has_processor = load_registry().family_of(checkpoint.config).has_processor
            lacking = checkpoint.missing_processor_files(has_processor, here)
            is_whole = has_metadata or not lacking
        return Snapshot(folder, commit) if is_whole else None


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # a partial file can be renamed at any moment
        return 0


def first_bytes(chunks: Iterable[bytes], count: int) -> bytes:
    """A server may ignore Range, and send the whole file."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) >= count:
            return bytes(data[:count])
    raise ConnectionError(f"the answer ended after {len(data):,} of {count:,} bytes")


def download_error(message: str) -> VlplatError:
    return VlplatError(message, 400, "download_failed")
