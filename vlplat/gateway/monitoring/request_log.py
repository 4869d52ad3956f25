"""One log line for each request. It has no text of the body but the model's name, and no error's message."""

import logging
import re
from collections import Counter, deque

from cachetools import TTLCache
from starlette.types import Scope

from vlplat import logs, request_lines
from vlplat.backends.stages import STAGES
from vlplat.cluster.usage.counts import UsageCounts
from vlplat.gateway.monitoring.metrics import Metrics
from vlplat.gateway.routing.trace import RequestTrace
from vlplat.protocol.chat import Delta, Event, Finished, PromptSize
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.keys import own_key

logger = logging.getLogger(request_lines.LOGGER)

CLIENT_GONE = 499  # nginx's status for a client that left before any was sent
_TOKEN_KINDS = ("prompt", "image", "cached", "completion")
_FIELD_PATH = re.compile(r"[a-z_]{1,40}(\[\d{1,6}\]|\.[a-z_]{1,40}){0,8}")  # any other may be a client's text
_LONGEST_TEXT, _DISTINCT_KEY_CHARACTERS = 200, 12
_UNLOGGED_LINES, _REPEAT_SECONDS = 5000, 60.0


class RequestRecord:
    """What becomes of a request, filled in as that happens."""

    def __init__(self, request_id: str, client_id: str | None) -> None:
        self.id, self.client_id, self.trace = request_id, client_id, RequestTrace()
        self.status, self.outcome = CLIENT_GONE, "ok"
        self.param: str | None = None
        self.model: str | None = None  # its own name, once it is found
        self.is_counted = False  # as usage
        self.tokens, self._images = Counter[str](), 0
        self._unfinished_tokens = Counter[int]()  # by choice
        self._prompts: dict[int, PromptSize] = {}  # by the first choice of each
        self._finished: set[int] = set()

    def refuse(self, error: VlplatError) -> None:
        self.outcome, self.param = error.code, error.param

    def observe(self, index: int, event: Event, shares_prompt: bool = False) -> None:
        """The tokens are counted as in the reply's usage, which has a shared prompt once."""
        if isinstance(event, Delta):
            self._unfinished_tokens[index] += len(event.generated)
        elif isinstance(event, Finished):
            del self._unfinished_tokens[index]
            self._finished.add(index)
            self._images += 0 if shares_prompt else len(event.seen)
            for kind in _TOKEN_KINDS[-1:] if shares_prompt else _TOKEN_KINDS:
                self.tokens[kind] += getattr(event, f"{kind}_tokens")

    def accept(self, prompts: dict[int, PromptSize]) -> None:
        self._prompts |= prompts

    def abandon(self) -> None:
        """The prompts of its unfinished answers count too, unless the model had yet to begin."""
        has_begun = self.trace.clock.read().stage not in ("waiting", "preprocessing")
        if has_begun or self._unfinished_tokens or self._finished:
            for size in (size for index, size in self._prompts.items() if index not in self._finished):
                self.tokens.update(prompt=size.tokens, image=size.image_tokens)
                self._images += size.images

    def usage(self) -> UsageCounts | None:
        """None if the model did nothing for it."""
        prompt, completion = (
            self.tokens["prompt"],
            self.tokens["completion"] + self._unfinished_tokens.total(),
        )
        if not (prompt or completion or self._finished):
            return None
        return UsageCounts(1, prompt, completion, self.tokens["cached"], self._images)

    def token_fields(self) -> dict[str, int | None]:
        """A prompt's are known only once an answer has ended, or its client has left."""
        tokens = self.tokens.copy()
        if self._unfinished_tokens:
            tokens["completion"] += self._unfinished_tokens.total()
        return {f"{kind}_tokens": tokens.get(kind) for kind in _TOKEN_KINDS}


class RequestLog:
    """Dashboards and probes poll, so such a line is only kept in memory, unless it is a new failure."""

    def __init__(self, metrics: Metrics) -> None:
        self.unlogged: deque[str] = deque(maxlen=_UNLOGGED_LINES)
        self._metrics, self._own_key = metrics, own_key()
        self._failing: TTLCache[tuple[str, int], None] = TTLCache(1000, _REPEAT_SECONDS)

    def write(self, record: RequestRecord, scope: Scope, is_inference: bool) -> None:
        seconds, path = record.trace.clock.read().seconds, self._loggable(scope["path"])
        fields: dict[str, object] = {"id": record.id, "method": scope["method"], "path": path}
        fields |= {"status": record.status, "outcome": record.outcome}
        if record.param and _FIELD_PATH.fullmatch(record.param):
            fields["param"] = record.param
        caller = scope["state"]["caller"]
        fields["key"] = self._loggable(caller.name) if caller else None
        if is_inference:
            asked = scope["state"].get("model", "")
            model = self._metrics.label(asked)
            fields["model"] = model or self._loggable(asked) or None
            # As short as in the model's log and its events.
            fields["replica"] = ",".join(replica[:6] for replica in record.trace.replicas) or None
            fields |= record.token_fields()
            if "completion" in record.tokens or (record.trace.replicas and record.outcome == "abandoned"):
                self._metrics.observe_stages(model, seconds)
        fields["seconds"] = f"{sum(seconds.values()):.5f}"
        if is_inference:
            fields |= {stage: f"{seconds[stage]:.5f}" if stage in seconds else None for stage in STAGES}
        if record.client_id is not None:
            fields["client_id"] = self._without_own_key(record.client_id)
        line = request_lines.format_fields(fields)
        is_polled = scope["method"] in ("GET", "HEAD") or path.startswith("/dashboard/")
        if not is_polled or self._is_new_failure(path, record.status):
            logger.info("%s", line)
        else:
            self.unlogged.append(logs.format_line(logger, line))

    def _loggable(self, text: str) -> str:
        return self._without_own_key(text)[:_LONGEST_TEXT]

    def _without_own_key(self, text: str) -> str:
        """A short one may be part of any path or name, and hiding it there would tell it."""
        if self._own_key and len(self._own_key) >= _DISTINCT_KEY_CHARACTERS:
            return text.replace(self._own_key, "...")
        return "/v1/keys/..." if self._own_key and text == f"/v1/keys/{self._own_key}" else text

    def count_unread(self, refusal: VlplatError) -> None:
        """A request that was refused before its body named a model."""
        self._metrics.requests.labels("", refusal.code).inc()

    def _is_new_failure(self, path: str, status: int) -> bool:
        if status < 400 or (path, status) in self._failing:
            return False
        self._failing[path, status] = None
        return True
