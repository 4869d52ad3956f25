"""The models that the workers have downloaded."""

from pydantic import BaseModel


class Download(BaseModel):
    source: str  # a hub id, with `modelscope:` before it where it came from there
    size_bytes: int  # on all the workers, with what vlplat has made from it. A shared disk counts once.
    partial: bool  # on every worker that has it, it was interrupted or has no weights
    workers: list[str]
    used_by: list[str]  # launched models


class Downloads(BaseModel):
    downloads: list[Download]
    unreachable: list[str] = []  # workers that did not answer


class DeletedDownload(BaseModel):
    source: str
    freed_bytes: int
    workers: list[str]  # that had it
    unreachable: list[str] = []  # any copy on these workers is still there
