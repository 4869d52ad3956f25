"""The gateway's routes, put together."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response

from vlplat.cluster.joining import SupervisorLink
from vlplat.cluster.router import Router
from vlplat.gateway.access import AccessGuard
from vlplat.gateway.chat import ChatResponse
from vlplat.gateway.errors import handle_errors
from vlplat.gateway.metrics import Metrics
from vlplat.gateway.models import model_routes
from vlplat.gateway.openai_request import ChatBody
from vlplat.gateway.operations import Doorway, operation_routes
from vlplat.gateway.placement import placement_routes
from vlplat.gateway.validation import read_body
from vlplat.media.fetch import Fetcher
from vlplat.protocol import settings


def create_app(
    supervisor: SupervisorLink,
    router: Router,
    fetcher: Fetcher,
    doorway: Doorway | None,
    stop: Callable[[], None],
) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(supervisor, router)
    handle_errors(app)
    app.add_middleware(AccessGuard, api_key=settings.api_key())

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return ChatResponse(await read_body(request, ChatBody), router, fetcher, metrics)

    app.include_router(model_routes(supervisor, router))
    app.include_router(placement_routes(supervisor))
    app.include_router(operation_routes(supervisor, router, metrics, doorway, stop))
    return app
