"""A chat request as a replica sees it, and the events that answer it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from vlplat.protocol.errors import VlplatError
from vlplat.protocol.media import MediaPart, Seen

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls"]
LoopPlace = Literal["reasoning", "tool_call"]
ReasoningEffort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]  # OpenAI's, less "none"
SettingSource = Literal["request", "launch", "checkpoint", "default"]
Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | MediaPart, ...]
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Json
    strict: bool  # a keyword that cannot be enforced is then refused
    param: str


@dataclass(frozen=True)
class Tools:
    shown: tuple[Tool, ...] = ()  # in the prompt
    allowed: tuple[Tool, ...] = ()  # in this answer
    required: bool = False
    several: bool = True


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. None takes the launch's default, or else the checkpoint's."""

    seed: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # Of the settings that were filled in.
    sources: Mapping[str, SettingSource] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class RawPrompts:
    """A text completion's, in place of messages: texts or token ids, which no template wraps."""

    prompts: tuple[str | tuple[int, ...], ...]  # a backend is given one
    n: int = 1  # choices for each
    echo: bool = False
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Pooling:
    """It asks for numbers in place of an answer.

    To embed, the messages are any system message and the input. To rerank, they are a query and a document.
    """

    task: Literal["embed", "rerank"]
    instruction: str | None = None
    dimensions: int | None = None


@dataclass(frozen=True)
class ChatRequest:
    id: str
    messages: tuple[Message, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    max_image_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no logprobs; 0: the chosen token's alone
    schema: Json | None = None  # of the answer's content
    tools: Tools = Tools()
    template_variables: Json = field(default_factory=dict)
    needs_box_units: bool = False
    box_image: int | None = None  # which must then exist
    generated: tuple["Token", ...] = ()  # by a replica that was lost; the answer goes on from them
    reasoning_effort: ReasoningEffort | None = None  # never beside an enable_thinking that is false
    thinking_budget: int | None = None  # the tokens after which a thought is closed
    prefers_thinking: bool = False  # it is turned on where it can be, and no model refuses it
    pooling: Pooling | None = None
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    bad_words: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    pattern: str | None = None  # a regular expression for the whole of the answer's content
    continue_final_message: bool = False
    stop_on_loop: bool = False
    add_generation_prompt: bool = True  # false only where it is tokenised, and not answered
    raw: RawPrompts | None = None  # only then can max_tokens be 0
    prediction: str = ""  # of the answer. It is only drafted from, so a backend may ignore it.
    key_id: str = ""  # of its API key. Waiting requests take turns by it.

    @property
    def needs_prompt_logprobs(self) -> bool:
        return bool(self.raw and self.raw.echo and self.top_logprobs is not None)

    @property
    def media(self) -> list[MediaPart]:
        return [part for message in self.messages for part in message.parts if not isinstance(part, str)]


@dataclass(frozen=True)
class Token:
    """A generated token. All but `id` are filled only when the request asks for logprobs."""

    id: int
    data: bytes = b""
    logprob: float | None = None
    alternatives: tuple["Token", ...] = ()


bare_token = lru_cache(2**16)(Token)  # of an id alone. Making one takes ten times as long as finding it.


@dataclass(frozen=True)
class ChoiceState:
    """One of a request's `n` answers. It travels beside the request, so that the files travel once."""

    id: str
    index: int
    generated: tuple[Token, ...] = ()

    def own_request(self, shared: ChatRequest) -> ChatRequest:
        raw, nth = shared.raw, self.index
        if raw:  # a prompt draws the same tokens in a list as alone
            which, nth = divmod(self.index, raw.n)
            raw = replace(raw, prompts=(raw.prompts[which],))
        sampling = replace(shared.sampling, seed=shared.sampling.seed + nth)
        return replace(shared, id=self.id, sampling=sampling, generated=self.generated, raw=raw)


@dataclass(frozen=True)
class CallPiece:
    """More of a tool call's arguments. A call's first piece has its name."""

    index: int
    name: str | None
    arguments: str


@dataclass(frozen=True)
class Echo:
    """A raw prompt. Its tokens come where logprobs are asked for, and the first has none."""

    text: str
    tokens: tuple[Token, ...] = ()


@dataclass(frozen=True)
class Delta:
    """More of the answer: whole characters only, and the tokens that they came from."""

    text: str
    tokens: tuple[Token, ...] = ()
    generated: tuple[Token, ...] = ()  # since the last delta, those whose text is still held back included
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    echo: Echo | None = None  # in the first delta, so an answer that is resumed has sent it

    def __bool__(self) -> bool:
        return bool(self.text or self.tokens or self.reasoning or self.calls or self.echo)


@dataclass(frozen=True)
class Loop:
    """It ended an answer. The content before `start` is good, and `period` characters repeat from there."""

    start: int
    period: int
    within: LoopPlace | None = None  # where it is not in the content, which is then good to its end


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    prompt_tokens: int
    image_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    seen: tuple[Seen, ...] = ()
    stop_string: str | None = None  # the one that ended it. llama.cpp does not say.
    pooled: bytes = field(default=b"", repr=False)  # an embedding or a score, in little-endian float32
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0  # drafted from the prediction, and not among completion_tokens
    loop: Loop | None = None


@dataclass(frozen=True)
class Failed:
    error: VlplatError


@dataclass(frozen=True)
class TokenCount:
    """Of a prompt, its images included."""

    prompt_tokens: int
    seen: tuple[Seen, ...] = ()

    @property
    def image_tokens(self) -> int:
        return sum(view.tokens for view in self.seen)


class PromptSize(NamedTuple):
    """Told as a request is accepted, since one that is abandoned has no `Finished`."""

    tokens: int
    image_tokens: int
    images: int


@dataclass(frozen=True)
class EncoderImage:
    seen: Seen
    pngs: tuple[bytes, ...] = field(repr=False)  # its tiles or frames, from the encoder's own tensors


@dataclass(frozen=True)
class InspectedPrompt:
    text: str  # with its runs of image tokens folded
    token_ids: list[int]
    sampling: Mapping[str, tuple[float | None, SettingSource]]
    images: tuple[EncoderImage, ...]

    @property
    def prompt_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def image_tokens(self) -> int:
        return sum(image.seen.tokens for image in self.images)


@dataclass(frozen=True)
class Tokenized:
    token_ids: list[int]
    token_strs: list[str] | None = None  # as the vocabulary spells them


Event = Delta | Finished | Failed
Events = list[tuple[str, Event]]  # each beside its request's id
