"""Serving the dashboard's files. They hold no secret, and the page itself asks for a key."""

import asyncio
import functools
import hashlib
import json
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from vlplat.gateway.access import Requires
from vlplat.gateway.validation import Body, read_body
from vlplat.protocol.launch import OF_A_CHECKPOINT, flag_of
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.reading.markdown import page_markdown

_FOLDER = Path(__file__).resolve().parents[2] / "dashboard"
# Not from `mimetypes`, which on Windows can call a script text/plain.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # so that an upgrade never meets the last release's scripts
}


class PageAnswer(Body):
    text: str = Field(max_length=200_000)  # several times what a page holds


def dashboard_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.api_route("/", methods=["GET", "HEAD"])
    @Requires("admin", asks_for_key=True)
    async def page(request: Request) -> Response:
        return _respond(request, "index.html")

    @routes.api_route("/dashboard/{name:path}", methods=["GET", "HEAD"])
    @Requires("admin", asks_for_key=True)
    async def asset(request: Request, name: str) -> Response:
        return _respond(request, name)

    @routes.post("/dashboard/markdown")
    @Requires("chat", is_limited=False)  # it is called again and again while one answer streams
    async def markdown(request: Request) -> Response:
        """So that the playground shows what `vlplat read` would write."""
        text = await asyncio.to_thread(page_markdown, (await read_body(request, PageAnswer)).text)
        return Response(text.encode(errors="replace"), headers=_HEADERS, media_type="text/plain")

    return routes


def _respond(request: Request, name: str) -> Response:
    if (content := _files().get(name)) is None:
        raise HTTPException(404)
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])


@functools.cache
def _files() -> dict[str, bytes]:
    """A request's path is only ever a key here, so it cannot lead out of the folder."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
    options = LaunchOptions.model_json_schema()["properties"]
    schemas = {
        name: schema | {"flag": flag_of(name), "ofCheckpoint": name in OF_A_CHECKPOINT}
        for name, schema in options.items()
    }
    return files | {"launch-options.js": f"export default {json.dumps(schemas)};".encode()}
