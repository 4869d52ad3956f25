"""What each part of a model takes on a device, in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from vlplat.placement import limits
from vlplat.placement.footprint import CacheSpec, Footprint, LayerSize, RankSize
from vlplat.placement.limits import LEAST_IMAGE_LIMITS, USUAL_LIMITS, BatchLimits, ImageLimits
from vlplat.protocol.models import Quantize
from vlplat.protocol.placement import EMBEDDINGS, HEAD, HOST, VISION, Dtype, layer

_MIB = 2**20
_PROCESS_BYTES = 1100 * _MIB  # Python with torch and transformers, a tokenizer, and the image decoders
_IMAGE_WORKER_BYTES = 700 * _MIB  # the same, with decoders of its own and nothing of the model
_CUDA_HOST_BYTES = 1024 * _MIB  # what CUDA's libraries add to that
_CUDA_CONTEXT_BYTES = 512 * _MIB  # on each GPU
_NCCL_BYTES, _NCCL_HOST_BYTES = 768 * _MIB, 256 * _MIB  # its kernels and buffers, for each rank
_QUANTISED_BYTES = {"int8": 1 + 4 / limits.INT8_GROUP, "int4": 0.5 + 4 / limits.INT4_GROUP}  # with scales
_ROUNDED_BYTES = 2 + 4 / 128  # at most, of a weight on CPU kernels that need not be exact
_CUBLAS_BYTES = 32 * _MIB  # its workspace, for each stream
_GRAPH_LAYER_BYTES = 64 * 2**10  # the driver's copy of a layer's launches, in one graph
_SAMPLING_BYTES = 80  # for each logit in hand; a sort takes most
_UNPACKED_COPIES, _ROUNDING_BYTES = 3, 24  # the second for each weight in hand
_DELTA_NET_BYTES = 48  # for each of a token's channels, in the chunked form's float32 copies
_DECODED_BYTES = 48 * _MIB  # of a photograph of 12 megapixels
_FEATURE_CONTEXTS = 8  # the feature cache holds the images of this many full contexts


def repacking_bytes(weights: int, rounds: bool) -> int:
    """What a loader takes on a GPU for a fused matrix, beyond what it keeps. Unpacked, a code is a byte."""
    return weights * _UNPACKED_COPIES + rounds * min(weights, limits.ROUNDED_WEIGHTS) * _ROUNDING_BYTES


@dataclass(frozen=True)
class PoolSizes:
    tokens: int
    window_tokens: int = 0  # for the layers that have a window
    states: int = 0


@dataclass(frozen=True)
class Share:
    """One device's part, but for the KV pool's size."""

    weights: int
    kv_token: int
    vision_peak: int
    working: int
    window_token: int = 0
    state: int = 0

    def cache_bytes(self, pools: PoolSizes) -> int:
        return (
            self.kv_token * pools.tokens + self.window_token * pools.window_tokens + self.state * pools.states
        )

    @property
    def fixed(self) -> int:
        return self.weights + self.vision_peak + self.working

    def __add__(self, other: "Share") -> "Share":
        return Share(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Costs:
    """For one kind of device, at a context and an image size; under tensor parallelism, for one rank."""

    model: Footprint
    device: str
    dtype: Dtype
    context: int
    image_tokens: int
    has_float8: bool = False
    quantize: Quantize | None = None
    batch: BatchLimits = USUAL_LIMITS
    images: ImageLimits = LEAST_IMAGE_LIMITS
    rank: int = 0
    rank_count: int = 1
    exact: bool = True

    @cached_property
    def own(self) -> Footprint | RankSize:
        """What has the widths that this rank works with."""
        if self.rank_count == 1:
            return self.model
        sizes = self.model.shardings[self.rank_count][self.rank]
        assert isinstance(sizes, RankSize)
        return sizes

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def kv_dtype(self) -> Dtype:
        return self.dtype if self.exact else "float16"

    @property
    def kv_itemsize(self) -> int:
        return 4 if self.kv_dtype == "float32" else 2

    @property
    def vision_dtype(self) -> Dtype:
        return "float32" if self.dtype == "float16" and self.model.vision_overflows_float16 else self.dtype

    @property
    def vision_itemsize(self) -> int:
        return 4 if self.vision_dtype == "float32" else 2

    @property
    def step_tokens(self) -> int:
        return limits.HOST_STEP_TOKENS if self.device == HOST else self.batch.step_tokens

    @property
    def token_feature_bytes(self) -> int:
        return self.model.hidden * self.model.image.features * self.vision_itemsize

    @property
    def feature_cache_bytes(self) -> int:
        most = min(
            self.batch.feature_cache_bytes, _FEATURE_CONTEXTS * self.context * self.token_feature_bytes
        )
        return most if self.model.batches and self.rank == 0 else 0

    @property
    def image_patches(self) -> int:
        return round(self.image_tokens * self.model.image.patches_per_token)

    @property
    def image_bytes(self) -> int:
        """Of the largest image's pixels, as a processor gives them."""
        return self.image_patches * self.model.image.patch_pixels * 4

    def with_host_limits(self, cores: int) -> "Costs":
        """Its limits, lowered to what suits this model on a CPU alone."""
        batch, images, least = self.batch, self.images, limits.HOST_CACHE_BYTES
        running = max(limits.HOST_RUNNING, limits.HOST_RUNNING_PER_CORE * cores)
        features = limits.HOST_CACHED_IMAGES * self.image_tokens * self.token_feature_bytes
        features = max(least, features, self.model.parameters() // 8)
        pixels = max(least, int(limits.HOST_CACHED_IMAGES * self.image_bytes / limits.USUAL_PIXEL_SHARE))
        at_once = max(1, cores // limits.HOST_CORES_PER_IMAGE)
        return replace(
            self,
            batch=replace(
                batch,
                max_running=min(batch.max_running, running),
                feature_cache_bytes=min(batch.feature_cache_bytes, features),
            ),
            images=replace(
                images,
                pixel_cache_bytes=min(images.pixel_cache_bytes, pixels),
                preprocessed_images=min(images.preprocessed_images, at_once),
            ),
        )

    def cache(self, size: LayerSize) -> CacheSpec:
        return self.own.layers[size.kind].cache if isinstance(self.own, RankSize) else size.cache

    def kv_token(self, layers: list[LayerSize]) -> int:
        return sum(self.cache(size).token_width for size in layers) * self.kv_itemsize

    def layer(self, size: LayerSize) -> int:
        itemsize = 1 if size.float8 and self.has_float8 else self._matrix_itemsize(self.quantize)
        matrices = int(size.matrices * itemsize) + self._widening(size.float32_matrices)
        if self.quantize == "int4":
            matrices += int(size.spared_matrices * (self._matrix_itemsize(None) - itemsize))
            matrices += int(size.sensitive_matrices * (self._matrix_itemsize("int8") - itemsize))
        vectors = size.vectors * self.itemsize
        if not isinstance(self.own, RankSize):
            return matrices + vectors + size.packed_bytes
        part = self.own.layers[size.kind]
        return bool(self.quantize) * part.split_bytes + round(
            matrices * part.matrices + vectors * part.vectors + size.packed_bytes * part.packed_bytes
        )

    def share(self, device_map: Mapping[str, str]) -> Share:
        model = self.model
        here = {module for module, device in device_map.items() if device == self.device}
        layers = [size for index, size in enumerate(model.layers) if layer(index) in here]
        in_layers = sum(map(self.layer, layers))
        weights = in_layers + self._tables(EMBEDDINGS in here, HEAD in here and model.has_head)
        weights += (VISION in here) * (model.vision * self.vision_itemsize - self._vision_saving())

        working = bool(layers) * self._step() + (HEAD in here) * self._logits(self.itemsize)
        working += (VISION in here) * self.feature_cache_bytes
        if VISION in here and not model.defers:  # the encoder is read whole, and packed before any layer
            working = max(working, self._vision_saving() - in_layers)
        is_shared = self.rank_count > 1
        if self.device == HOST:
            # Loading is over before anything else begins.
            working = max(
                working + self._image_caches() + self._logits(4) * (HEAD not in here and self.rank == 0),
                self._loading(layers),
                self._loading_tables(HEAD in here) - in_layers,
            )
            uses_cuda = any(device.startswith("cuda") for device in device_map.values())
            working += _PROCESS_BYTES + uses_cuda * (_CUDA_HOST_BYTES + is_shared * _NCCL_HOST_BYTES)
        elif self.device.startswith("cuda"):
            if model.batches and HEAD in here:
                whole = EMBEDDINGS in here and len(layers) == len(model.layers)
                working += (self.rank == 0) * self._sampling() + whole * self._graphs()
            # The KV cache, which holds a context at the least, is not there yet while the layers load.
            later = self.context * self.kv_token([size for size in layers if not size.cache.window])
            working = max(working, self._repacking(layers) - later - (VISION in here) * self._vision_peak())
            working += _CUDA_CONTEXT_BYTES + is_shared * _NCCL_BYTES
        return Share(
            weights,
            self.kv_token([size for size in layers if not size.cache.window]),
            (VISION in here) * self._vision_peak(),
            working,
            self.kv_token([size for size in layers if size.cache.window]),
            4 * sum(self.cache(size).state_width for size in layers),
        )

    @property
    def _is_tuned(self) -> bool:
        return self.device == HOST and self.dtype == "float32"

    @property
    def _is_compiled(self) -> bool:
        return self._is_tuned and self.model.has_cpu_kernels

    @property
    def _rounds_matrices(self) -> bool:
        return self._is_compiled and not self.exact

    def _tables(self, has_embeddings: bool, has_head: bool) -> int:
        model, rows = self.model, self.own.vocabulary
        rounded, stored = _QUANTISED_BYTES["int8"], 2 if model.narrow_embeddings else self.itemsize
        embedding = rounded if self.quantize and model.defers else stored
        head = self._matrix_itemsize(self.quantize and "int8")
        if model.wide_head and not (self.quantize or self._rounds_matrices):
            head = self.itemsize
        if model.tied and has_embeddings and has_head:
            if model.defers and (self.quantize or self._is_compiled):  # rows are looked up in the head
                embedding = 0
            elif not (model.batches and (self.device == HOST or self.itemsize == 4 or self.quantize)):
                head = 0
        further = model.layer_input_width * (
            rows * (rounded if self.quantize else stored) + model.hidden * stored
        )
        return int(
            has_embeddings * (rows * model.hidden * embedding + further)
            + has_head * model.hidden * (rows * head + self.itemsize)
        )

    def _matrix_itemsize(self, quantize: Quantize | None) -> float:
        if quantize:
            return _QUANTISED_BYTES[quantize]
        if self._rounds_matrices:
            return _ROUNDED_BYTES
        return 2 if self._is_tuned and self.model.narrow_matrices else self.itemsize

    def _widening(self, count: int) -> int:
        """What so many weights cost more for not being kept in 16 bits."""
        if self.quantize or self._rounds_matrices:
            return 0
        return int(count * (self.itemsize - self._matrix_itemsize(None)))

    def _vision_saving(self) -> int:
        """By packing the encoder's matrices."""
        if self.quantize == "int8" or (self.quantize and self.device == HOST):
            return int(self.model.vision_matrices * (self.vision_itemsize - _QUANTISED_BYTES["int8"]))
        return int(self.model.vision_matrices * (self.itemsize - self._matrix_itemsize(None)))

    def _step(self) -> int:
        model = self.model
        tokens = self.step_tokens if model.batches else self.context
        tokens += model.whole_images * 2 * self.image_tokens  # two chunks can each run on to an image's end
        if self._is_compiled:  # they attend where the cache lies
            return self._activations(tokens)
        gathered = max(self.context, limits.GROUP_SLOTS * model.batches) * self.own.kv_width
        gathered += (not self.exact) * gathered // 2  # before it is widened
        mask = model.batches * tokens * self.context
        in_torch = not self._is_tuned and any(size.cache.state_width for size in model.layers)
        chunked = in_torch * tokens * _DELTA_NET_BYTES * self.own.query_width
        return self._activations(tokens) + max((gathered + mask) * self.itemsize, chunked)

    def _activations(self, tokens: int) -> int:
        model, own = self.model, self.own
        # The MLP's three activations are the most that a layer holds; RoPE works in float32.
        activations = tokens * (3 * own.inner + 3 * model.hidden + 3 * (own.query_width + own.kv_width))
        activations += tokens * 3 * model.layer_input_width
        is_packed = bool(self.quantize) or any(size.packed_bytes for size in model.layers)
        widened = (self.device != HOST and is_packed) * 2 * limits.WIDENED_WEIGHTS
        return (activations + widened) * self.itemsize

    def _sampling(self) -> int:
        """A GPU's table of penalised tokens, and what its work takes beyond a float32 copy of the logits."""
        rows = self.batch.max_running
        beyond = max(0, min(rows, limits.SAMPLED_ROWS) * _SAMPLING_BYTES - rows * 4 * (self.itemsize != 4))
        return (rows * 2 + beyond) * self.model.vocabulary

    def _graphs(self) -> int:
        """Those for decoding and those for prompts each keep a step's memory, and they share their inputs."""
        rows, tokens, model = self.batch.max_running, min(self.step_tokens, limits.GRAPH_TOKENS), self.model
        parts = (rows + limits.MAX_RUNNING) * self.own.query_width * 4  # of single tokens' attention
        steps = self._activations(rows + tokens) + 2 * (parts + _CUBLAS_BYTES)
        mixers = len({(size.cache.window, size.cache.state_width) for size in model.layers})
        inputs = tokens * model.hidden * (1 + model.image.features) * self.itemsize
        graphs = 8 + (rows + tokens) // 48  # about so many sizes get one
        return (
            steps
            + inputs
            + mixers * limits.GRAPH_BLOCKS * 8
            + graphs * len(model.layers) * _GRAPH_LAYER_BYTES
        )

    def _logits(self, itemsize: int) -> int:
        """With their copy in float32. A rank holds its own part, all the parts, and their join."""
        rows = self.batch.max_running if self.model.batches else 1
        copies = 2 + 1 / self.rank_count if self.rank_count > 1 else 1
        return int(rows * self.model.vocabulary * (copies * itemsize + 4 * (itemsize != 4 and not self.rank)))

    def _vision_peak(self) -> int:
        image, patches = self.model.image, max(self.image_patches, self.images.encoder_patches)
        by_tile = image.by_tile and self.model.batches and not self.images.encoder_patches
        at_once = image.tile_patches if by_tile else max(patches, image.tile_patches)
        # A block holds its input, the norm's output, queries, keys and values (some in float32 for RoPE) and
        # the attention's output; then the MLP's activations. Attention itself never holds all its scores.
        block = at_once * (12 * image.width + 3 * image.inner)
        tokens = max(self.image_tokens, round(self.images.encoder_patches / image.patches_per_token))
        passes = 1 if self.rank else self.rank_count  # the first rank is sent the others' features
        features = (1 + passes) * tokens * self.model.hidden * image.features
        return (block + features + patches * image.patch_pixels) * self.vision_itemsize

    def _image_caches(self) -> int:
        images, patch = self.images, self.model.image.patch_pixels * 4
        in_pass = 4 * images.encoder_patches * patch  # joined, and copied to pinned memory
        if self.rank:  # it is sent the images that it encodes
            return max(in_pass, 2 * self.image_patches * patch)
        # Processors copy as they go. Each of the decoders' threads may hold a picture meanwhile.
        lanes = max(images.preprocessed_images, 3 * images.workers) * 4 * self.image_bytes
        lanes += (limits.PREPROCESSED_IMAGES - images.preprocessed_images) * _DECODED_BYTES
        processes = 0 if self.model.engine else images.workers * _IMAGE_WORKER_BYTES
        return images.pixel_cache_bytes + lanes + processes + in_pass

    def _repacking(self, layers: list[LayerSize]) -> int:
        """Of the whole model's widths, since under act-order a rank unpacks whole matrices."""
        model = self.model
        if not model.batches or not any(self.quantize or size.packed_bytes for size in layers):
            return 0
        largest = model.hidden * max(2 * model.inner, 2 * model.query_width + model.kv_width)
        return limits.LOADERS * repacking_bytes(largest, bool(self.quantize))

    def _loading(self, layers: list[LayerSize]) -> int:
        """Each loader holds the largest fused matrix as stored and as joined, and may widen or round it."""
        copies = 10 if self.quantize or (layers and self._is_tuned) else 4
        return self.model.batches * limits.LOADERS * 2 * self.model.inner * self.model.hidden * copies

    def _loading_tables(self, has_head: bool) -> int:
        """Beyond what is kept, before any layer is read: the head as it is read or rounded, and padded."""
        model, rows = self.model, self.own.vocabulary
        if not model.batches:
            return 0
        if model.wide_head or not model.narrow_embeddings:  # it may be worked out whole, in float32
            return rows * max(model.hidden, model.layer_input_width) * 4 * 2
        return has_head * rows * model.hidden * (1 if self.quantize else 2) * 2
