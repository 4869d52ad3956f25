"""Checking fields against a model, with errors that name the field."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from vlplat.protocol.errors import VlplatError

Model = TypeVar("Model", bound=BaseModel)

HAS_EQUIVALENT = "has_equivalent"  # the type of a problem whose message is what to use for its field


def validate(fields: Any, model: type[Model]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise field_error(error.errors()[0]) from None


def field_error(problem: Any) -> VlplatError:
    """The offending value is left out: it may be a prompt or an image."""
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    param = path.lstrip(".")[:200]
    if problem["type"] == HAS_EQUIVALENT:
        param = f"{param}.{problem['ctx']['field']}".lstrip(".")
        message = f"{param} is not supported. Use {problem['msg']} in its place."
        return VlplatError(message, 400, "unsupported_parameter", param)
    if problem["type"] == "extra_forbidden":
        message = f"{param} is not supported. /openapi.json lists the fields and values that are."
        return VlplatError(message, 400, "unsupported_parameter", param)
    reason = "Input should be a JSON object" if problem["type"] == "model_type" else problem["msg"]
    return VlplatError(f"{param or 'The body'}: {reason.removeprefix('Value error, ')}.", param=param or None)
