"""The gateway's routes, put together."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response

from vlplat.cluster.router import Router
from vlplat.gateway.access import AccessGuard
from vlplat.gateway.chat import ChatResponse
from vlplat.gateway.errors import handle_errors
from vlplat.gateway.models import model_routes
from vlplat.gateway.openai_request import ChatBody
from vlplat.gateway.placement import placement_routes
from vlplat.gateway.validation import read_body
from vlplat.media.fetch import Fetcher


def create_app(supervisor: Any, api_key: str | None, fetcher: Fetcher, stop: Callable[[], None]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    router = Router(supervisor)
    release = version("vlplat")
    handle_errors(app)
    app.add_middleware(AccessGuard, api_key=api_key)
    app.include_router(model_routes(supervisor, router))
    app.include_router(placement_routes(supervisor))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "service": "vlplat", "version": release}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return ChatResponse(await read_body(request, ChatBody), router, fetcher)

    @app.delete("/v1/clusters")
    async def shutdown() -> dict[str, bool]:
        try:
            await asyncio.gather(
                *(supervisor.terminate(model.id) for model in await supervisor.list_models())
            )
        finally:
            stop()
        return {"result": True}

    return app
