"""A prompt as the model takes it: /v1/chat/inspect, and vLLM's /tokenize and /detokenize."""

import base64
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from vlplat.cluster.replica.service import Replica
from vlplat.gateway.access import Requires
from vlplat.gateway.chat import ChatService
from vlplat.gateway.dialect import Fetch
from vlplat.gateway.in_flight import ByteReservation
from vlplat.gateway.keys.models import default_model
from vlplat.gateway.openai.chat import ChatDialect, shown_image
from vlplat.gateway.openai.decoding import TokenId
from vlplat.gateway.openai.request import ChatBody, ChatMessage
from vlplat.gateway.openapi import takes
from vlplat.gateway.routing.relay import Relay
from vlplat.gateway.validation import Body
from vlplat.protocol import limits
from vlplat.protocol.api.inspection import Detokenization, Inspection, Tokenization
from vlplat.protocol.chat import ChatRequest, InspectedPrompt, RawPrompts, Tokenized


def inspection_routes(service: ChatService) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/chat/inspect", response_model=Inspection, openapi_extra=takes(ChatBody))
    @Requires("chat", ChatDialect)
    async def inspect(request: Request, pngs: bool = True) -> Response:
        """The prompt, sampling settings and pixels that a chat request would give the model."""
        dialect = await service.read(request, ChatDialect)
        encode = partial(_inspection, request.state.reservation, dialect.has_seed)
        return service.query(request, dialect, lambda relay: relay.ask(Replica.inspect, pngs), encode)

    @routes.post("/tokenize", response_model=Tokenization, openapi_extra=takes(TokenizeBody))
    @Requires("chat", TokenizeDialect)
    async def tokenize(request: Request) -> Response:
        """vLLM's: the token ids of a prompt, or of messages with their images."""
        dialect = await service.read(request, TokenizeDialect)
        dialect.model = dialect.model or await default_model(service.router.table, request.state.caller)
        return service.query(request, dialect, dialect.ask, _tokenization)

    @routes.post("/detokenize", response_model=Detokenization, openapi_extra=takes(DetokenizeBody))
    @Requires("chat", DetokenizeDialect)
    async def detokenize(request: Request) -> Response:
        """vLLM's: the text of token ids, control tokens included."""
        dialect = await service.read(request, DetokenizeDialect)
        dialect.model = dialect.model or await default_model(service.router.table, request.state.caller)
        return service.query(request, dialect, dialect.ask, lambda text, _: {"prompt": text})

    return routes


class TokenizeBody(ChatBody):
    neutral: ClassVar = {name: own for name, own in ChatBody.neutral.items() if not name.startswith("add_")}

    model: str = Field("", description="It can be left out while one model runs.")
    prompt: str | None = Field(None, max_length=limits.TOKENIZED_CHARACTERS, description="With no template.")
    messages: list[ChatMessage] = Field(default_factory=list)
    add_special_tokens: bool | None = Field(None, description="For a prompt, where it is true by default.")
    add_generation_prompt: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("messages get the special tokens of a chat, so leave out add_special_tokens")
        return self


class DetokenizeBody(Body):
    model: str = Field("", description="It can be left out while one model runs.")
    tokens: list[TokenId]


class TokenizeDialect(ChatDialect):
    body_type, id_prefix = TokenizeBody, "tokn"
    _body: TokenizeBody

    async def translate(self, fetch: Fetch) -> ChatRequest:
        body = self._body
        if body.prompt is None:
            return replace(await super().translate(fetch), add_generation_prompt=body.add_generation_prompt)
        raw = RawPrompts((body.prompt,), add_special_tokens=body.add_special_tokens is not False)
        return ChatRequest(self._id, (), raw=raw)

    async def ask(self, relay: Relay) -> Tokenized:
        return await relay.ask(Replica.tokenize, self._body.return_token_strs)


class DetokenizeDialect(ChatDialect):
    """It has chat's errors, and never an answer."""

    body_type, id_prefix = DetokenizeBody, "tokn"

    def __init__(self, request_id: str, body: DetokenizeBody) -> None:
        self.model, self.is_streamed = body.model, False
        self._id, self._tokens = request_id, body.tokens

    async def translate(self, fetch: Fetch) -> ChatRequest:
        return ChatRequest(self._id, ())

    async def ask(self, relay: Relay) -> str:
        return await relay.ask(Replica.detokenize, self._tokens)


def _inspection(reservation: ByteReservation, has_seed: bool, seen: InspectedPrompt, context: int) -> object:
    reservation.take(2 * sum(len(png) for image in seen.images for png in image.pngs))  # until it is read
    # Each request without a seed is given one of its own, so this one's says nothing of an answer's.
    settings = dict(seen.sampling) | ({} if has_seed else {"seed": (None, "default")})
    return {
        "prompt": seen.text,
        "token_ids": seen.token_ids,
        "context_length": context,
        "fits": len(seen.token_ids) < context,
        "sampling": {name: {"value": value, "source": source} for name, (value, source) in settings.items()},
        "images": [
            {**shown_image(image.seen), "pngs": [base64.b64encode(png).decode() for png in image.pngs]}
            for image in seen.images
        ],
    }


def _tokenization(own: Tokenized, context: int) -> object:
    ids = own.token_ids
    return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": own.token_strs}
