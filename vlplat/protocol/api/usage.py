"""What the keys have used, as the server reports it."""

from typing import Literal

from pydantic import BaseModel
from typing_extensions import TypedDict


class DailyUsage(BaseModel):
    """Of one key on one model, in one day."""

    day: str  # in UTC, as YYYY-MM-DD
    key: str  # its name
    model: str
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt's
    images: int


class UsageList(TypedDict):
    object: Literal["list"]
    data: list[DailyUsage]
