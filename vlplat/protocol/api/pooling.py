"""The replies of the embedding and reranking routes."""

from typing import Literal

from pydantic import BaseModel, Field


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int] = Field(description="cached_tokens and image_tokens.")


class InputEmbedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int = Field(description="Of its input.")
    page: int | None = Field(description="With per_page, counted from 1.")
    embedding: list[float] | str = Field(description="Of length 1. As base64, little-endian float32.")


class Embeddings(BaseModel):
    """An embedding for each input, in their order."""

    id: str
    object: Literal["list"] = "list"
    model: str
    data: list[InputEmbedding]
    usage: PoolingUsage

    @property
    def vectors(self) -> list[list[float]]:
        return [own.embedding for own in self.data if isinstance(own.embedding, list)]


class RankedText(BaseModel):
    text: str = Field(description="Files are not sent back.")


class RankedDocument(BaseModel):
    index: int = Field(description="Among the request's documents.")
    page: int | None = Field(description="With per_page, counted from 1.")
    relevance_score: float = Field(description="From 0 to 1.")
    document: RankedText | None


class Ranking(BaseModel):
    """Documents with their scores, the most relevant first."""

    id: str
    model: str
    results: list[RankedDocument]
    usage: PoolingUsage
    meta: dict[str, dict[str, int]] = Field(description="The tokens again, where Xinference has them.")
