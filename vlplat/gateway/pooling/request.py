"""The bodies of embedding and reranking requests, in OpenAI's, vLLM's and Xinference's forms."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from vlplat.gateway.openai.parts import File, ImageUrl, Part, VideoUrl
from vlplat.gateway.openai.request import ChatMessage, MediaDefaults
from vlplat.gateway.validation import Body, parse_json
from vlplat.protocol import limits
from vlplat.protocol.chat import Json, Pooling
from vlplat.protocol.errors import VlplatError

PlacedParts = list[tuple[str, Part]]  # each after its place in the body
Instruction = Annotated[str, Field(max_length=limits.INSTRUCTION_CHARACTERS)]


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


class PoolingInput(Body):
    """Either `content`, or any of the others, which the model is shown in this order."""

    neutral: ClassVar = {"role": ("user",)}

    video: VideoUrl | None = None
    image: list[ImageUrl] = Field(default_factory=list, description="One or several; each can be a bare URL.")
    file: list[File] = Field(default_factory=list, description="Likewise, of PDFs, images or videos.")
    text: list[str] = Field(default_factory=list, description="One or several.")
    content: list[Part] = Field(default_factory=list, description="As in a chat message.")

    @classmethod
    def normalize(cls, data: Json) -> Json:
        if "type" in data:
            return {"content": [data]}
        for name, key in (("image", "url"), ("file", "file_data"), ("content", "text")):
            if name in data:
                given = data[name] if isinstance(data[name], list) else [data[name]]
                data[name] = [{key: own} if isinstance(own, str) else own for own in given]
        if isinstance(data.get("video"), str | list):
            data["video"] = {"url": data["video"]}
        return data | ({"text": _listed(data["text"])} if "text" in data else {})

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if bool(self.content) == bool(self.video or self.image or self.file or self.text):
            raise ValueError("give text, image, video or file; or content alone")
        return self

    def parts(self, param: str) -> PlacedParts:
        kinds = {
            "video": [Part.model_construct(type="video_url", video_url=self.video)] if self.video else [],
            "image": [Part.model_construct(type="image_url", image_url=own) for own in self.image],
            "file": [Part.model_construct(type="file", file=own) for own in self.file],
            "text": [Part.model_construct(type="text", text=own) for own in self.text],
            "content": self.content,
        }
        return [(f"{param}.{name}[{at}]", part) for name, own in kinds.items() for at, part in enumerate(own)]


class EmbeddingInput(PoolingInput):
    instruction: Instruction | None = Field(default=None, description="In place of the request's.")


def _as_object(value: object) -> object:
    if isinstance(value, int | list):
        raise ValueError(
            "give text or an object, not token ids or a list; in LangChain, set "
            "check_embedding_ctx_length=False"
        )
    return {"text": value} if isinstance(value, str) else value


Candidate = Annotated[PoolingInput, BeforeValidator(_as_object, str | PoolingInput)]
Embedded = Annotated[EmbeddingInput, BeforeValidator(_as_object, str | EmbeddingInput)]


@dataclass(frozen=True)
class PoolingItem:
    """What gets one embedding or one score."""

    param: str
    messages: list[tuple[str, PlacedParts]]  # each after its role
    pooling: Pooling


class PoolingBody(Body):
    ignored = frozenset({"user", "request_id"})
    neutral: ClassVar = {
        "priority": (0,),
        **dict.fromkeys(("use_activation", "normalize", "normalize_embeddings"), (True,)),
        "add_special_tokens": (True,),
    }
    task: ClassVar[Literal["embed", "rerank"]]

    model: str
    instruction: Instruction | None = Field(
        default=None, description="What to look for. Default: the model's own."
    )
    per_page: bool = Field(default=False, description="A result for each page of a PDF or a TIFF.")
    max_image_tokens: int | None = Field(default=None, ge=1, description="For each result's pictures.")
    mm_processor_kwargs: MediaDefaults = Field(default_factory=MediaDefaults.model_construct)

    @classmethod
    def normalize(cls, data: Json) -> Json:
        # Xinference's client sends its keywords twice: as fields, and as JSON in one more.
        if isinstance(data.get("kwargs"), str) and isinstance(extra := parse_json(data["kwargs"]), dict):
            del data["kwargs"]
            given = ((name, own) for name, own in extra.items() if name not in cls.ignored)
            data = {name: own for name, own in given if own not in (None, *cls.neutral.get(name, ()))} | data
        variables = data.get("chat_template_kwargs")
        if isinstance(variables, dict) and variables.keys() <= {"instruction", "instruct"}:
            data = data.pop("chat_template_kwargs") | data
        if "instruct" in data and data.setdefault("instruction", data["instruct"]) == data["instruct"]:
            del data["instruct"]
        return data

    @abstractmethod
    def items(self) -> list[PoolingItem]: ...


class EmbeddingBody(PoolingBody):
    task = "embed"
    neutral: ClassVar = PoolingBody.neutral | {
        # vLLM needs these to build the prompt that the model was trained on, and we always build it.
        "continue_final_message": (True, False),
        "add_generation_prompt": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "return_sparse": (False,),
    }

    input: Annotated[list[Embedded], BeforeValidator(_listed, Embedded | list[Embedded])] = Field(
        default_factory=list, max_length=limits.POOLED
    )
    messages: list[ChatMessage] = Field(
        default_factory=list, description="vLLM's form of one input: any system message, and a user's."
    )
    dimensions: int | None = Field(default=None, ge=1, description="Keep so many, and normalise them.")
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("messages")
    @classmethod
    def _are_one_input(cls, messages: list[ChatMessage]) -> list[ChatMessage]:
        if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
            is_empty = not any(part.source or part.text for part in messages[-1].content)
            messages = messages[:-1] if is_empty else messages
        if [message.role for message in messages] not in (["user"], ["system", "user"]):
            raise ValueError(
                "give one user message, after any system message; for several inputs, give input"
            )
        return messages

    def items(self) -> list[PoolingItem]:
        if bool(self.input) == bool(self.messages):
            raise VlplatError("Give either input or messages, with something to embed.", param="input")
        if len(self.messages) > 1 and self.instruction:
            raise VlplatError("The system message is the instruction. Leave one out.", param="instruction")
        if self.messages:
            messages: list[tuple[str, PlacedParts]] = [
                (
                    message.role,
                    [(f"messages[{m}].content[{p}]", own) for p, own in enumerate(message.content)],
                )
                for m, message in enumerate(self.messages)
            ]
            return [PoolingItem("messages", messages, Pooling("embed", self.instruction, self.dimensions))]
        return [
            PoolingItem(
                f"input[{index}]",
                [("user", own.parts(f"input[{index}]"))],
                Pooling("embed", own.instruction or self.instruction, self.dimensions),
            )
            for index, own in enumerate(self.input)
        ]


class RerankBody(PoolingBody):
    task = "rerank"
    ignored = PoolingBody.ignored | {"return_len"}

    query: Candidate
    documents: Annotated[list[Candidate], BeforeValidator(_listed, Candidate | list[Candidate])] = Field(
        min_length=1, max_length=limits.POOLED
    )
    top_n: int = Field(default=0, ge=0, description="Keep so many of the best. 0 keeps all.")
    return_documents: bool = Field(default=True, description="Send their text back.")

    def items(self) -> list[PoolingItem]:
        query, pooling = ("user", self.query.parts("query")), Pooling("rerank", self.instruction)
        return [
            PoolingItem(f"documents[{index}]", [query, ("user", own.parts(f"documents[{index}]"))], pooling)
            for index, own in enumerate(self.documents)
        ]
