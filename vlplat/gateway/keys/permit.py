"""One request of a limited key: letting it in, what it costs, and the headers that say what is left."""

import asyncio
import math

from starlette.types import Message, Send

from vlplat.cluster.rate_limits import Refusal, Spending
from vlplat.gateway.keys.limiter import KeyAccount
from vlplat.gateway.monitoring.request_log import RequestRecord
from vlplat.protocol.chat import ChatRequest
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import RATE_LIMITED

RATE_LIMIT_HEADERS = [
    f"x-ratelimit-{what}-{unit}"
    for unit in ("requests", "tokens")
    for what in ("limit", "remaining", "reset")
]

ANSWER_TOKENS, FILE_TOKENS = 512, 1024  # guesses, which are held only until the request ends
_GUESSED_SHARE = 4  # a quarter of tpm at most, so that a wrong guess adds 15 s at most to a Retry-After
_BYTES_A_TOKEN = 4
_NOT_ITS_FAULT = (429, 503)


class Permit:
    def __init__(self, account: KeyAccount, key_name: str, record: RequestRecord) -> None:
        self._account, self._key_name, self._record = account, key_name, record
        self._is_admitted, self._is_closed, self._prompt, self._guess = False, False, 0, 0
        self._refusal: Refusal | None = None
        account.follow(self, self._spent_so_far)

    @property
    def counts_tokens(self) -> bool:
        return bool(self._account.rates.tpm)

    async def admit(self) -> None:
        await self._take(Spending(requests=1))
        self._is_admitted = True

    async def reserve(self, prompt: int, guess: int) -> None:
        """Before the model runs, so that requests that start together cannot all spend the same tokens."""
        guess = max(1, min(guess, (self._account.rates.tpm or 0) // _GUESSED_SHARE))
        await self._take(Spending(tokens=prompt + guess))
        self._prompt, self._guess = prompt, guess

    async def close(self, status: int) -> None:
        """The true cost takes the place of what was reserved."""
        if not self._is_closed:
            self._is_closed = True
            tokens = self._tokens(0)
            self._account.end(self, Spending(int(self._is_admitted and status not in _NOT_ITS_FAULT), tokens))
            if self._is_admitted:
                await asyncio.shield(self._account.exchange())

    def around(self, send: Send) -> Send:
        """It closes before the last byte leaves, so that the client's next request finds the slot free."""

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", ()))
                if any(name == b"content-length" for name, _ in headers):  # the reply is whole
                    await self.close(message["status"])
                own = {name.encode(): value.encode() for name, value in self._headers().items()}
                message = {**message, "headers": [*(h for h in headers if h[0] not in own), *own.items()]}
            elif not message.get("more_body"):
                await self.close(self._record.status)
            await send(message)

        return sending

    def _spent_so_far(self) -> Spending:
        return Spending(int(self._is_admitted), max(self._prompt + self._guess, self._tokens(self._prompt)))

    def _tokens(self, least_prompt: int) -> int:
        """As its usage is counted. A request that reserved none, such as a count, runs no model."""
        if not (self._guess and (usage := self._record.usage())):
            return 0
        return max(least_prompt, usage.prompt_tokens) + usage.completion_tokens

    async def _take(self, wanted: Spending) -> None:
        if not (refusal := await self._account.exchange(wanted)):
            return
        self._refusal, name, rates = refusal, self._key_name, self._account.rates
        seconds = math.ceil(refusal.seconds)
        if refusal.limit == "rpm":
            message = f"The key {name} has used its --rpm of {rates.rpm:,}. Try again in {seconds:,} s."
        elif refusal.limit == "tpm":
            message = f"The key {name} has used its --tpm of {rates.tpm:,}. Try again in {seconds:,} s."
        else:
            message = (
                f"The key {name} has as many open requests as its --concurrency of {rates.concurrency:,}. "
                "Try again when one has ended."
            )
        raise VlplatError(message, 429, RATE_LIMITED)

    def _headers(self) -> dict[str, str]:
        allowance = self._account.allowance
        headers = {"retry-after": str(math.ceil(self._refusal.seconds))} if self._refusal else {}
        for unit, bucket in (("requests", allowance.requests), ("tokens", allowance.tokens)):
            if bucket.limit:
                headers[f"x-ratelimit-limit-{unit}"] = str(bucket.limit)
                headers[f"x-ratelimit-remaining-{unit}"] = str(bucket.remaining)
                headers[f"x-ratelimit-reset-{unit}"] = as_duration(bucket.seconds_until(bucket.limit))
        return headers


def as_duration(seconds: float) -> str:
    """As OpenAI writes one: 12ms, 1.5s or 6m0s."""
    if 0 < (milliseconds := math.ceil(seconds * 1000)) < 1000:
        return f"{milliseconds}ms"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h" * bool(hours) + f"{minutes}m" * bool(hours or minutes) + f"{milliseconds / 1000:g}s"


def text_tokens(request: ChatRequest) -> int:
    """Roughly: a gateway has no tokenizer."""
    parts = [part for message in request.messages for part in (*message.parts, message.reasoning)]
    prompts = request.raw.prompts if request.raw else ()
    size = sum(len(own.encode(errors="replace")) for own in (*parts, *prompts) if isinstance(own, str))
    return math.ceil(size / _BYTES_A_TOKEN) + sum(len(own) for own in prompts if isinstance(own, tuple))
