"""The OpenAPI description. Routes read their own bodies, within limits, so they declare them here."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, get_type_hints

from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter

from vlplat.gateway.access import declared_by
from vlplat.gateway.errors import Error
from vlplat.gateway.phrased import TEXT_FIELDS, Phrases
from vlplat.protocol.chat import Json

_REF = "#/components/schemas/{model}"
_ABOUT = (
    "In a request, null means absent, and a field that is not listed is refused by name. Content parts are "
    "also read in the spellings of Qwen's, LangChain's and Anthropic's clients."
)


def takes(body: type[BaseModel]) -> Json:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": _schema(body)}}}}


def streams(data: object) -> Json:
    """Server-sent events, each with data of this type."""
    events = {"schema": {"type": "string"}, "x-event-data": _schema(data)}
    return {"responses": {"200": {"content": {"text/event-stream": events}}}}


def describe(routes: Sequence[APIRoute]) -> Json:
    spec = get_openapi(title="vlplat", version=version("vlplat"), description=_ABOUT, routes=routes)
    components = spec["components"]
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    for route in (route for route in routes if route.include_in_schema):
        dialect = declared_by(route).dialect
        error = get_type_hints(dialect.error_body)["return"] if dialect else Error
        components["schemas"][error.__name__] = _schema(error)
        content = {"application/json": {"schema": {"$ref": _REF.format(model=error.__name__)}}}
        failure = {"description": "An error", "content": content}
        for method in route.methods or ():
            operation = spec["paths"][route.path_format][method.lower()]
            operation["responses"].pop("422", None)  # FastAPI's own shape, which is never sent
            operation["responses"] |= {"4XX": failure, "5XX": failure}
            if role := declared_by(route).role:
                operation |= {"security": [{"key": []}, {"x-api-key": []}, {}], "x-role": role}
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    for model in TEXT_FIELDS:
        components["schemas"][model.__name__]["properties"]["phrases"] = _schema(Phrases)
    hoisted: Json = {}
    _hoist(spec, hoisted)
    components["schemas"] = hoisted | components["schemas"]
    return spec


def _schema(kind: Any) -> Json:
    return TypeAdapter(kind).json_schema(ref_template=_REF)


def _hoist(node: Any, found: Json) -> None:
    if isinstance(node, dict):
        found |= node.pop("$defs", {})
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _hoist(child, found)
