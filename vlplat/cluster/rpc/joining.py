"""Finding the supervisor's address from its URL.

The request holds nothing secret, and the reply is not trusted: TLS at that address shows who has the token.
"""

from collections.abc import Awaitable, Callable

import httpx
from pydantic import BaseModel, Field, ValidationError

from vlplat.cluster.rpc.actors import PeerAbsentError
from vlplat.protocol import settings
from vlplat.protocol.api import trust
from vlplat.protocol.errors import VlplatError

SUPERVISOR, WORKER = "supervisor", "worker"  # their actors' ids
JOIN_PATH = "/v1/cluster/join"
PROTOCOL = 7  # of the pickled messages between a cluster's processes, so moving their classes changes it

Locate = Callable[[], Awaitable[str]]


class JoinRefusedError(VlplatError):
    """Trying again will not help. To a gateway's callers, who are not at fault, the supervisor is away."""

    def __init__(
        self, message: str, status: int = 503, code: str = "supervisor_unreachable", param: str | None = None
    ) -> None:
        super().__init__(message, status, code, param)


class JoinReply(BaseModel):
    """Every release reads these fields, to tell its user of an upgrade."""

    protocol: int
    version: str = Field(pattern=r"^[0-9A-Za-z .+!()-]+$", max_length=64)
    host: str | None = Field(pattern=r"^[\w.:%-]+$", max_length=253)  # None for the URL's own
    port: int = Field(gt=0, lt=2**16)


def token_refused(address: str) -> JoinRefusedError:
    return JoinRefusedError(
        f"The supervisor at {address} refused the token. Give the one that `vlplat token` "
        "prints on its machine."
    )


def by_url(url: str) -> Locate:
    endpoint = settings.parse_endpoint(url)
    url = endpoint.geturl()
    trust.client_context(endpoint)  # so that a bad CA file stops the start

    async def locate() -> str:
        try:
            verify = trust.client_context(endpoint)
            async with httpx.AsyncClient(trust_env=False, timeout=5, verify=verify) as client:
                response = await client.get(url + JOIN_PATH)
        except httpx.RequestError as error:
            if message := trust.explain_tls_failure(url, error):
                raise JoinRefusedError(message) from error
            raise PeerAbsentError(f"{url} does not answer ({type(error).__name__})") from error
        reply = _read(url, response)
        if reply.protocol != PROTOCOL:
            raise JoinRefusedError(f"The supervisor runs vlplat {reply.version}. Install that here too.")
        return f"{reply.host or endpoint.hostname}:{reply.port}"

    return locate


def at_address(address: str) -> Locate:
    async def locate() -> str:
        return address

    return locate


def _read(url: str, response: httpx.Response) -> JoinReply:
    if response.status_code >= 500:  # a proxy, before a supervisor that is down
        raise PeerAbsentError(f"{url} answers with HTTP {response.status_code}")
    if response.status_code == 401 and "invalid_token" in response.text:  # it wants a proof of the token
        raise JoinRefusedError(
            f"The supervisor at {url} runs an earlier vlplat, which does not encrypt. Upgrade it first."
        )
    if response.status_code == 400 and trust.HTTPS_REQUIRED in response.text:
        raise JoinRefusedError(f"{url} speaks HTTPS. Write https:// in --join.")
    try:
        return JoinReply.model_validate_json(response.content)
    except ValidationError:
        raise JoinRefusedError(f"{url} is no vlplat supervisor. Give --join its URL.") from None
