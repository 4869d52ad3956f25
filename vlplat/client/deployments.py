"""Applying a file of deployments, with what it names on this machine, and exporting one."""

import os
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from vlplat.client.errors import InvalidRequestError
from vlplat.client.launching import options_json
from vlplat.client.media.files import local_path
from vlplat.client.steps import BaseClient, IsAsync, Steps, Work, call
from vlplat.protocol.chat import Json
from vlplat.protocol.deployments.nodes import MOST_CHARACTERS, mistake, too_large
from vlplat.protocol.deployments.reading import FileEntry, check_names, read_entries
from vlplat.protocol.deployments.result import ApplyResult
from vlplat.protocol.errors import VlplatError

_MOST_BYTES = 4 * MOST_CHARACTERS


@dataclass(frozen=True)
class LoadedFile:
    text: str
    local: dict[str, Json]  # by model and key: whole paths, and the contents of files


DeploymentFile = str | os.PathLike[str] | BinaryIO | LoadedFile


class DeploymentRoutes(BaseClient[IsAsync]):
    @call
    def apply(
        self, file: DeploymentFile, *, prune: bool = False, dry_run: bool = False, stop_first: bool = False
    ) -> Steps[ApplyResult]:
        """Make the models as a YAML file says, given its path or a binary stream. Returns once they are."""
        loaded = yield Work(lambda: load_file(file))
        body = vars(loaded) | {"prune": prune, "dry_run": dry_run, "stop_first": stop_first}
        return (yield from self._fetch(ApplyResult, "POST", "/v1/apply", body))

    @call
    def export(self) -> Steps[str]:
        """The launched models, as the text of the file that `apply` takes."""
        return (yield from self._send(self._request("GET", "/v1/export"))).text


def load_file(file: DeploymentFile) -> LoadedFile:
    """It is checked as far as it can be with no server. A stream's paths start at the working folder."""
    if isinstance(file, LoadedFile):
        return file
    try:
        if isinstance(file, str | os.PathLike):
            with (path := local_path(file)).open("rb") as stream:
                text, folder = _read(stream), path.parent.resolve() if path.is_file() else Path()
        else:
            text, folder = _read(file), Path()
        entries = read_entries(text)
        local = {entry.name: _local_values(entry, folder) for entry in entries}
        check_names(entries, [entry.check(local[entry.name]) for entry in entries])
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot read {str(file)[:200]}: {error.strerror}. Check the path."
        ) from error
    except VlplatError as error:
        message = f"{error.message}\nNothing was applied."
        raise InvalidRequestError(message, error.status, error.code, error.param) from None
    return LoadedFile(text, {name: values for name, values in local.items() if values})


def _read(stream: BinaryIO) -> str:
    if not isinstance(data := stream.read(_MOST_BYTES + 1), bytes):
        raise VlplatError("The stream gives text. Open the file in binary mode, or give its path.")
    if len(data) > _MOST_BYTES:
        raise too_large()
    try:  # YAML is UTF-8, or UTF-16 with its mark, which is what PowerShell's `>` writes
        return data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise mistake(
            data.count(b"\n", 0, error.start) + 1, "It is not UTF-8. Save the file as that."
        ) from None


def _local_values(entry: FileEntry, folder: Path) -> Json:
    """A path begins with a dot or a tilde, so that no folder can change what a hub id means."""
    values: Json = {}
    for key, written in entry.values.items():
        if not isinstance(written, str):
            continue
        if key in ("model", "lora", "processor") and written.startswith((".", "~")):
            values[key] = os.path.abspath(folder / local_path(written))  # noqa: PTH100 (a link keeps its name)
        elif key == "device_map" or (key == "chat_template" and not {"{", "\n"} & set(written)):
            try:
                values |= options_json({key: folder / local_path(written)})
            except VlplatError as error:
                raise entry.mistake(key, error.message) from None
    return values
