"""The output file, which is also all that a job needs to resume. docs/batch.md gives its format."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlplat.cli.batch.rows import Row
from vlplat.protocol.chat import Json
from vlplat.protocol.errors import VlplatError

FORMAT = 1

_LINE_START = b'{"format": '
_LONGEST_NAME = 2000  # a data URL is not worth repeating
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers split at these


class Answers:
    """A line is appended as each answer comes. `settle` puts them in the order of the rows."""

    def __init__(self, path: Path, rows: Sequence[Row], model: str, options: Json) -> None:
        self._path, self._model, self._options = path, model, _digest(options)
        self._rows = dict(zip(_keys(rows), rows, strict=True))
        self._lines = dict(self._read_answered())

    def pending(self) -> list[tuple[str, Row]]:
        """Each beside its key."""
        return [(key, row) for key, row in self._rows.items() if key not in self._lines]

    def add(self, key: str, outcome: Json) -> None:
        row = self._rows[key]
        record = {
            "format": FORMAT,
            "question_id": row.id,
            "images": [name[:_LONGEST_NAME] for name in row.images],
            "prompt": row.question,
            **outcome,
            "model_id": self._model,
            "resume": {"row": key, "options": self._options},
        }
        text = json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS)
        self._lines[key] = text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate as JSON has it
        with _writing(self._path), self._path.open("ab") as file:
            file.write(self._lines[key])

    def settle(self) -> None:
        """The old file stands until the new one is whole."""
        draft = _beside(self._path, "tmp")
        with _writing(self._path):
            with draft.open("wb") as file:
                if self._path.exists():
                    shutil.copymode(self._path, draft)
                file.writelines(self._lines[key] for key in self._rows if key in self._lines)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)

    def _read_answered(self) -> Iterator[tuple[str, bytes]]:
        """Failed rows are left out, and so are asked again."""
        with _writing(self._path):
            data = self._path.read_bytes() if self._path.exists() else b""
        lines = data.removeprefix(b"\xef\xbb\xbf").rstrip(b"\0").split(b"\n")  # a power cut can leave zeros
        for number, line in enumerate(map(bytes.strip, lines), 1):
            if not line:
                continue
            try:
                record = json.loads(line)
                if record["format"] > FORMAT:
                    raise self._refusal(number, "was written by a later vlplat. Upgrade this one")
                key, options, error = record["resume"]["row"], record["resume"]["options"], record["error"]
                is_asked = key in self._rows
            except (ValueError, LookupError, TypeError) as fault:
                is_torn = isinstance(fault, ValueError) and _LINE_START.startswith(line[: len(_LINE_START)])
                if is_torn and number == len(lines):  # the job was killed in mid-line
                    continue
                raise self._refusal(number, "is not an answer of `vlplat batch`. Delete it") from None
            if error:
                continue
            if (model := record.get("model_id")) != self._model:
                raise self._refusal(number, f"is an answer of {model}. Resume with that model")
            if options != self._options:
                raise self._refusal(number, "was answered with other options. Resume with those")
            if not is_asked:
                raise self._refusal(
                    number,
                    "answers a question that is not in this job. Give the same INPUT and --prompt, delete it",
                )
            yield key, line + b"\n"

    def _refusal(self, number: int, problem: str) -> VlplatError:
        return VlplatError(
            f"Line {number} of {self._path} {problem}, or give another --out. Nothing was changed."
        )


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    if path.exists() and not path.is_file():
        raise VlplatError(f"--out {path} is not a plain file. Give a name like answers.jsonl.")
    lock = FileLock(_beside(path, "lock"))
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise VlplatError(f"Another `vlplat batch` is writing {path}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def _keys(rows: Sequence[Row]) -> Iterator[str]:
    """By content, so that the input can be saved in another form or order. Equal rows are counted."""
    seen = Counter[str]()
    for row in rows:
        seen[digest := _digest([str(row.id), row.question, row.images])] += 1
        yield f"{digest}-{seen[digest]}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{ending}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VlplatError(
            f"Cannot write {path}: {error.strerror}. Check the disk and the folder's permissions, and run "
            "the same command again."
        ) from error
