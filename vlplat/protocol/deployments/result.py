"""What applying a file does, or would do."""

from typing import Literal

from pydantic import BaseModel

Action = Literal["launch", "scale", "update", "terminate"]


class AppliedChange(BaseModel):
    name: str
    action: Action


class ApplyResult(BaseModel):
    dry_run: bool
    changes: list[AppliedChange]  # in the order that they are made
    unchanged: list[str]
    diff: str  # for people
    notices: list[str] = []
