"""The gateway's routes, put together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from fastapi import FastAPI
from fastapi.routing import APIRoute

from vlplat.cluster.supervisor.connection import SupervisorConnection
from vlplat.gateway.access import Access, declared_by
from vlplat.gateway.anthropic.messages import messages_routes
from vlplat.gateway.chat import ChatService
from vlplat.gateway.deployments.routes import deployment_routes
from vlplat.gateway.errors import handle_errors
from vlplat.gateway.keys.limiter import Limiter
from vlplat.gateway.middleware import RequestMiddleware
from vlplat.gateway.monitoring.metrics import Metrics
from vlplat.gateway.monitoring.request_log import RequestLog
from vlplat.gateway.monitoring.usage_reporter import UsageReporter
from vlplat.gateway.openai.chat import chat_routes
from vlplat.gateway.openai.completions import completion_routes
from vlplat.gateway.openai.inspection import inspection_routes
from vlplat.gateway.openai.responses.dialect import response_routes
from vlplat.gateway.openapi import describe
from vlplat.gateway.phrased import PhrasedResponse
from vlplat.gateway.pooling.routes import pooling_routes
from vlplat.gateway.routes.dashboard import dashboard_routes
from vlplat.gateway.routes.docs_page import docs_routes
from vlplat.gateway.routes.keys import key_routes
from vlplat.gateway.routes.logs import log_routes
from vlplat.gateway.routes.models import model_routes
from vlplat.gateway.routes.operations import RpcEndpoint, operation_routes
from vlplat.gateway.routes.rollout import rollout_routes
from vlplat.gateway.routes.usage import usage_routes
from vlplat.gateway.routing.router import Router
from vlplat.media.fetch import Fetcher
from vlplat.protocol.keys import KeyRole

DIALECT_ROUTES = [chat_routes, response_routes, completion_routes, messages_routes]


def create_app(
    supervisor: SupervisorConnection,
    router: Router,
    fetcher: Fetcher,
    access: Access,
    usage: UsageReporter,
    limiter: Limiter,
    rpc_endpoint: RpcEndpoint | None,
    stop: Callable[[], None],
) -> FastAPI:
    metrics = Metrics(supervisor, router)
    request_log = RequestLog(metrics)
    service = ChatService(router, fetcher, metrics, usage)
    groups = [
        *(dialect_routes(service) for dialect_routes in DIALECT_ROUTES),
        inspection_routes(service),
        pooling_routes(service),
        rollout_routes(supervisor, router.table),  # before the route that takes any two segments for a hub id
        model_routes(supervisor, router),
        key_routes(supervisor, router.table, access),
        usage_routes(usage, router.table),
        operation_routes(supervisor, router, metrics, rpc_endpoint, stop),
        log_routes(supervisor, router.table, request_log),
        deployment_routes(supervisor, router.table),
        dashboard_routes(),
        docs_routes(lambda: describe(routes)),
    ]
    routes: list[APIRoute] = [cast(APIRoute, route) for group in groups for route in group.routes]
    for route in routes:
        declared_by(route)  # or the gateway does not start
    app = FastAPI(openapi_url=None, default_response_class=PhrasedResponse)
    for group in groups:
        app.include_router(group)
    app.add_middleware(RequestMiddleware, routes=routes, access=access, limiter=limiter, log=request_log)
    handle_errors(app, partial(_list_routes, routes))
    return app


def _list_routes(routes: Sequence[APIRoute], role: KeyRole | None) -> str:
    usable = (own for own in routes if role == "admin" or declared_by(own).role != "admin")
    listed = (own for own in usable if own.include_in_schema)
    return ", ".join(f"{method} {own.path_format}" for own in listed for method in sorted(own.methods or ()))
