"""Reading a JSON body into a model, with errors that name the field."""

import asyncio
import json
from typing import Any, ClassVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, model_validator

from vlplat.protocol.errors import VlplatError
from vlplat.protocol.validation import Model, validate

MAX_BODY_BYTES = 256 * 2**20
_INLINE_BYTES = 2**20


class Body(BaseModel):
    """Null means absent. An unknown field is refused, because ignoring it could change the result."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change the result
    # Unsupported fields, each with the values that ask for nothing.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }


async def read_body(request: Request, model: type[Model]) -> Model:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            limit = f"{MAX_BODY_BYTES // 2**20} MiB"
            raise VlplatError(
                f"The request is over {limit}. Send fewer or smaller images.", 413, "body_too_large"
            )
    return _parse(data, model) if len(data) < _INLINE_BYTES else await asyncio.to_thread(_parse, data, model)


def _parse(data: bytearray, model: type[Model]) -> Model:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise VlplatError(f"The request's body is not valid JSON: {error}.") from error
    return validate(fields, model)
