"""The questions of a job, from a folder or a file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlplat.cli.batch import fields
from vlplat.cli.batch.records import Record, read_records
from vlplat.cli.terminal import say
from vlplat.client.question import is_url, local_path
from vlplat.protocol.errors import VlplatError

_SUFFIXES = ".jpg .jpeg .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .pdf".split()  # noqa: SIM905


@dataclass(frozen=True)
class Row:
    id: str | int | None
    question: str = ""
    images: tuple[str, ...] = ()  # as they were written
    folder: Path = Path()
    problem: str | None = None  # why it cannot be asked

    def sources(self) -> list[str | Path]:
        return [image if is_url(image) else self.folder / image for image in self.images]


class _BadRowError(Exception):
    pass


def read_rows(source: Path, prompt: str | None, image_dir: Path | None, encoding: str | None) -> list[Row]:
    if (source := local_path(source)).is_dir():
        if image_dir:
            raise VlplatError(f"{source} is the folder of images already. Leave out --image-dir.")
        return _folder_rows(source, prompt)
    folder = local_path(image_dir) if image_dir else source.parent
    if image_dir and not folder.is_dir():
        raise VlplatError(f"--image-dir {folder} is not a folder. Check the path.")
    records = read_records(source, encoding)
    rows = [_row(record, number, prompt, folder.absolute()) for number, record in enumerate(records, 1)]
    if not rows:
        raise VlplatError(f"{source} holds no question. Write one on each line, under a CSV's header.")
    if all(row.problem for row in rows):
        raise VlplatError(f"No row of {source} can be asked. {rows[0].problem}")
    others = dict.fromkeys(
        name for record in records for name, _ in record.cells if not fields.field_of(name)
    )
    if unread := ", ".join([name for name in others if name][:20]):
        say(f"Note: these columns are not read: {unread}.")
    if not any(row.images for row in rows):
        fix = f"A column of images is called {fields.IMAGE_NAMES}."
        if image_dir:
            raise VlplatError(f"--image-dir is given, but no row of {source} names an image. {fix}")
        say(f"Note: no row names an image, so the questions go alone. {fix}")
    return rows


def _folder_rows(folder: Path, prompt: str | None) -> list[Row]:
    def refuse(error: OSError) -> None:
        raise VlplatError(f"Cannot list {error.filename}: {error.strerror}. Mend that, or move it away.")

    if not prompt:
        raise VlplatError('A folder needs a question for its images, like --prompt "Describe this."')
    names: list[str] = []
    others: list[str] = []
    for parent, children, files in os.walk(folder, onerror=refuse):
        children[:] = [child for child in children if not child.startswith(".")]
        others += [f"{child}/" for child in children if Path(parent, child).is_symlink()]  # not followed
        for path in (Path(parent, file).relative_to(folder) for file in files if not file.startswith(".")):
            (names if path.suffix.lower() in _SUFFIXES else others).append(path.as_posix())
    if not names:
        raise VlplatError(f"{folder} holds no image or PDF. Their names end in {', '.join(_SUFFIXES)}.")
    if others:
        say(f"Note: left out, as neither images nor PDFs: {len(others):,}, such as {min(others)}.")
    # A file can be named like a URL.
    return [
        Row(name, prompt, (f"./{name}" if is_url(name) else name,), folder.absolute())
        for name in sorted(names)
    ]


def _row(record: Record, number: int, prompt: str | None, folder: Path) -> Row:
    found: dict[fields.Field | None, list[tuple[str, Any]]] = {
        "id": [],
        "question": [],
        "image": [],
        None: [],
    }
    for name, value in record.cells:
        found[fields.field_of(name)].append((name, value))
    row_id = None
    try:
        if record.problem:
            raise _BadRowError(record.problem)
        row_id = _id(found["id"], number)
        question, images = _question(found["question"], prompt), _images(found["image"])
        if prompt and not images:
            raise _BadRowError(f"names no image for --prompt. Its column is called {fields.IMAGE_NAMES}.")
    except _BadRowError as error:
        return Row(row_id, problem=f"{record.place} {error}")
    return Row(row_id, question, images, folder)


def _id(cells: list[tuple[str, Any]], number: int) -> str | int | None:
    if not cells:
        return number
    value = _only([cell for cell in cells if fields.plain(cell[0]) != "id"] or cells, "id")
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        return int(value)
    if not isinstance(value, str | int | None):
        raise _BadRowError("has an id that is neither text nor a whole number. Write it in quotes.")
    return None if value == "" else value


def _question(cells: list[tuple[str, Any]], prompt: str | None) -> str:
    question = _only(cells, "question") if cells else None
    if not isinstance(question, str | None):
        raise _BadRowError(f"has a {cells[0][0]!r} that is not text. Write it in quotes.")
    own = question if question and question.strip() else None
    if own and prompt:
        raise _BadRowError(
            "has its own question, and --prompt gives another. For common words, use --system."
        )
    if not (asked := own or prompt):
        raise _BadRowError(f"has no question. Put it under {fields.QUESTION_NAMES}, or give --prompt.")
    return asked


def _images(cells: list[tuple[str, Any]]) -> tuple[str, ...]:
    """`image_1` and `image_2` are two pictures. `image` and `image_url` could be one picture twice."""
    kinds = {fields.plain(name).rstrip("0123456789"): (name, value) for name, value in cells}
    if len(kinds) > 1:
        _only(list(kinds.values()), "image")
    values = [item for _, value in cells for item in (value if type(value) is list else [value])]
    if not all(isinstance(value, str | None) for value in values):
        raise _BadRowError("has an image that is not text. Give a path, a URL, or a list of them.")
    named = (value.strip() for value in values if value and value.strip())
    return tuple(name if is_url(name) else name.replace("\\", "/") for name in named)


def _only(cells: list[tuple[str, Any]], what: str) -> Any:
    if len(cells) > 1:
        raise _BadRowError(
            f"has both {cells[0][0]!r} and {cells[1][0]!r}, and either could be the {what}. Rename the other."
        )
    return cells[0][1]
