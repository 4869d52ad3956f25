"""Reading a JSON body into a model, with errors that name the field."""

import asyncio
import json
from typing import Any, ClassVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, model_validator

from vlplat.protocol import limits
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.validation import Model, validate

_INLINE_BYTES = 2**16


class Body(BaseModel):
    # Null means absent. An unknown field is refused, because ignoring it could change the result.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change the result
    # Unsupported fields, each with the values that ask for nothing.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def respell(cls, data: Any) -> Any:
        """Other clients' ways of writing it, as ours. An object comes without its nulls."""
        return data

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            data = {
                name: value
                for name, value in data.items()
                if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
            }
        return cls.respell(data)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).setdefault("properties", {})
        properties |= {
            name: {"description": "Ignored: it cannot change the result."} for name in sorted(cls.ignored)
        }
        properties |= {name: {"enum": list(values)} for name, values in cls.neutral.items()}
        return schema


async def read_body(request: Request, model: type[Model]) -> Model:
    """The limits are checked as it arrives: parsing holds up every other request, so it must be brief."""
    _check_size(int(request.headers.get("content-length", 0)))
    data, marks = bytearray(), 0
    async for chunk in request.stream():
        data += chunk
        _check_size(len(data))
        marks += sum(chunk.count(mark) for mark in (b",", b"[", b"{") if mark in chunk)
        if marks > limits.JSON_MARKS:
            raise limits.over_limit(
                f"The request has more than {limits.JSON_MARKS:,} commas and brackets. Send less.", None
            )
    return _parse(data, model) if len(data) < _INLINE_BYTES else await asyncio.to_thread(_parse, data, model)


def parse_json(text: str | bytearray) -> Any:
    """Raises a ValueError, also where it is nested deeper than later steps could follow."""
    too_deep = limits.over_limit(
        f"The request's JSON is nested more than {limits.NESTING} deep. Flatten it.", None
    )
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(limits.NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"The request is over {limits.BODY_BYTES // 2**20} MiB. Send fewer or smaller files."
        raise VlplatError(message, 413, "body_too_large")


def _parse(data: bytearray, model: type[Model]) -> Model:
    try:
        fields = parse_json(data)
    except ValueError as error:
        raise VlplatError(f"The request's body is not valid JSON: {error}.") from error
    return validate(fields, model)
