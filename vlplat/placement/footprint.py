"""A model's sizes, in elements, so that they hold for any device and dtype."""

from pydantic import BaseModel

from vlplat.protocol import features
from vlplat.protocol.placement import Dtype


class CacheSpec(BaseModel, frozen=True):
    """What a layer keeps for a request. It is all that the planner and the cache know of the layer."""

    token_width: int = 0  # of each token's keys and values, in paged blocks
    window: int | None = None  # only so many of the latest tokens are kept
    state_width: int = 0  # of a recurrent state, in float32, whatever the request's length
    source: int | None = None  # it keeps nothing, and reads the cache of this earlier layer


class LayerSize(BaseModel):
    matrices: int  # in floating point
    vectors: int
    packed_bytes: int = 0
    float32_matrices: int = 0  # those of the matrices that an adapter takes out of 16 bits
    spared_matrices: int = 0  # those that --quantize int4 leaves alone
    sensitive_matrices: int = 0  # those that it leaves 8 bits
    float8: bool = False  # its matrices take a byte each, on a GPU that computes in that
    cache: CacheSpec
    kind: int = 0  # its place in a `RankSize`'s layers


class LayerShard(BaseModel):
    """What one rank holds of a layer. The first three are fractions of the `LayerSize`'s."""

    matrices: float
    vectors: float
    packed_bytes: float
    split_bytes: int = 0  # more with --quantize, for the scales of groups that ranks share
    cache: CacheSpec


class RankSize(BaseModel):
    """One rank's part of the decoder, under tensor parallelism."""

    layers: list[LayerShard]  # one for each kind
    inner: int
    query_width: int
    kv_width: int
    vocabulary: int


# By the number of ranks: what each holds, or else what so many cannot share out, like "28 attention heads".
Shardings = dict[int, list[RankSize] | str]


class ImageLoad(BaseModel):
    """What an image asks of the vision encoder."""

    least_tokens: int  # of an image that is shrunk as far as the family can
    most_tokens: int
    usual_tokens: int | None = None  # the most with no budget, where its makers set that
    patches_per_token: float
    tile_patches: int = 0  # the fewest that it encodes
    by_tile: bool = False  # natively, it encodes a tile at a time
    width: int
    inner: int
    patch_pixels: int
    features: int = 1  # vectors that it gives the decoder for each token

    def tokens(self, budget: int) -> int:
        return max(self.least_tokens, min(self.most_tokens, budget))


class EngineLoad(BaseModel):
    """What differs where another program runs the model."""

    name: str
    host_bytes: int  # its processes and caches, and our replica
    rank_bytes: int = 0  # more on the host, for each device
    gpu_bytes: int
    step_tokens: int
    block_tokens: int
    pool_contexts: int  # by default
    has_slots: bool = False  # each running request holds a whole context
    # Where the files decide these, and not --dtype:
    dtype: Dtype | None = None
    vision_bytes: int = 0
    table_bytes: int = 0  # the embeddings and the head
    # For tensor parallelism:
    kv_heads: int = 1
    shared_out: dict[str, int] = {}  # counts that the GPUs must divide, by what they count


class CudaBuild(BaseModel):
    """What the installed torch was compiled for."""

    version: str  # of CUDA, such as "13.0"
    architectures: list[str]  # such as "sm_80", "sm_90a" and "compute_120"


class Footprint(BaseModel):
    family: str
    backend: str = ""  # `create_backend` fills it, with `supports` and `runs_bundled_code`
    notices: list[str] = []
    batches: bool  # it has a KV pool, and takes a prompt in chunks. Otherwise it runs one request, whole.
    splits: bool  # over several devices
    supports: list[str] = sorted(features.USUAL)
    engine: EngineLoad | None = None
    runs_bundled_code: bool = False
    host_refusal: str | None = None  # why it cannot run on the CPU
    spills: bool = True  # onto the host, beside GPUs
    sees_gpus: bool = False  # torch does, whatever NVML says
    device_types: list[str] = ["cpu", "cuda", "mps"]  # that this build of torch, or of the engine, has
    cuda_build: CudaBuild | None = None
    has_nccl: bool = True

    context: int
    longest_context: int  # with RoPE scaling
    hidden: int
    inner: int
    query_width: int
    kv_width: int  # of one token's keys and values, in the widest layer
    vocabulary: int
    layer_input_width: int = 0  # of a second table and a projection beside the embeddings
    overflows_float16: bool = False

    vision: int
    vision_matrices: int = 0  # those of them that the kernels pack
    vision_overflows_float16: bool = False
    tied: bool
    has_head: bool = True  # a model that embeds or reranks holds none
    layers: list[LayerSize]
    shardings: Shardings = {}
    prefers_ranks: bool = True  # to a split by layers, where no --tp is given
    image: ImageLoad
    whole_images: bool = False  # an image's tokens see each other, and so run in one step
    defers: bool = False  # its tables and its encoder's matrices are read only as they are packed
    has_cpu_kernels: bool = False  # the compiled ones
    # Stored in 16 bits, and kept so on a CPU that computes in float32.
    narrow_matrices: bool = False
    narrow_embeddings: bool = False
    wide_head: bool = False  # but for the head, which is widened from a quantised one, or has an adapter

    quantised_ref: str | None = None  # a catalogue entry with the same shape in 4 bits
    quantised_layers: list[LayerSize] = []
    quantised_shardings: Shardings = {}

    def parameters(self) -> int:
        """About. A byte of a quantised checkpoint counts as two."""
        layers = sum(size.matrices + 2 * size.packed_bytes for size in self.layers)
        return layers + self.vision + (2 - self.tied) * self.vocabulary * self.hidden

    def quantised(self) -> "Footprint":
        """That of `quantised_ref`."""
        return self.model_copy(
            update={"layers": self.quantised_layers, "shardings": self.quantised_shardings}
        )
