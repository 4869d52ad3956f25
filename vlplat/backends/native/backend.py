"""Loading the native engine, and the thread that drives it."""

import math
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property, partial

import torch

from vlplat import system
from vlplat.backends.base import warm_up_request
from vlplat.backends.config import ModelConfig
from vlplat.backends.devices import hardware
from vlplat.backends.devices.audit import audit, module_tensors
from vlplat.backends.devices.collectives import ALONE, RankGroup
from vlplat.backends.inputs.processor import Job
from vlplat.backends.native.cache_manager import CacheManager
from vlplat.backends.native.calibration.rounded_layers import RoundedLayers
from vlplat.backends.native.cpu.library import is_built
from vlplat.backends.native.encoder.batches import Encoder
from vlplat.backends.native.encoder.runner import VisionRunner
from vlplat.backends.native.engine import Engine
from vlplat.backends.native.executor import Executor
from vlplat.backends.native.layers.decoder import Decoder
from vlplat.backends.native.pooling import PooledRows
from vlplat.backends.native.ranks.executor import LeadingExecutor
from vlplat.backends.native.ranks.group import can_connect, use_device
from vlplat.backends.native.ranks.images import SharedEncode
from vlplat.backends.native.ranks.model import RankLoaded, RankModel, merged_notices
from vlplat.backends.native.ranks.pool import RankPool
from vlplat.backends.native.selection import choose_kernels
from vlplat.backends.torch_backend import TorchBackend
from vlplat.models.adapters.files import AdaptedFiles
from vlplat.models.catalogue import Quantised
from vlplat.models.loader.base import ModelLoader, NativeModel
from vlplat.models.loader.device_spec import DeviceSpecs
from vlplat.models.loader.pretrained import hollow_model, load_config, tensor_renamer
from vlplat.models.loader.sizes import Sizes, loader_sizes, twin_sizes
from vlplat.models.registry import load_registry
from vlplat.models.weights.files import WeightFiles
from vlplat.placement.limits import BLOCK_SIZE
from vlplat.placement.memory import PoolSizes
from vlplat.placement.sharding import Shard
from vlplat.protocol import features
from vlplat.protocol.chat import ChatRequest, Pooling
from vlplat.protocol.errors import VlplatError, launch_error
from vlplat.protocol.placement import Plan

_UNCALIBRATED = (
    "This checkpoint is quantised already, so --quantize int4 rounds only its other layers, and without "
    "calibration."
)


class NativeBackend(TorchBackend):
    times_encoding = True
    supports = (
        TorchBackend.supports
        | features.FINE_TUNES
        | {
            features.BATCHING,
            features.RESUMING,
            features.PROMPT_LOGPROBS,
            features.POOLING,
            "quantize",
            "kv_cache",
        }
    ) | ({"tp"} if can_connect() else set())
    _ranks: RankPool | None = None

    @classmethod
    def refusal(cls, config: ModelConfig) -> str | None:
        if config.scheme and not config.scheme.is_supported:
            return f"it does not read {config.scheme} weights"
        return config.family.native_refusal(config.checkpoint)

    def sizes(self, config: ModelConfig) -> Sizes:
        loader, narrow = self._loader, config.files.sixteen_bit
        widened = loader.widened_shapes(config.files.shapes, config.scheme)
        in_encoder = [shape for shape in widened if shape[0] != loader.spec.vocabulary]
        has_wide_tables = len(in_encoder) < len(widened)
        sizes = loader_sizes(loader, self._files, config.scheme)
        if not config.adapter or config.options.lora:  # or another --model would leave the adapter out
            sizes |= _quantised_twin(config, loader)
        sizes |= {
            "batches": True,
            "splits": True,
            "prefers_ranks": self._is_built_in,
            "has_head": config.task == "chat",
            "defers": self._is_built_in,
            "vision_matrices": max(0, loader.vision_matrices() - sum(map(math.prod, in_encoder))),
            "has_cpu_kernels": is_built(),
            "narrow_matrices": narrow and is_built(),
            "narrow_embeddings": narrow and loader.narrow_embeddings and not has_wide_tables,
            "wide_head": has_wide_tables,
        }
        if isinstance(self._files, AdaptedFiles):
            self._files.add_to(sizes, bool(config.options.quantize))
        return sizes

    @property
    def _speculates(self) -> bool:
        return self.config.options.speculate == "auto" and self.config.task == "chat"

    @property
    def _is_built_in(self) -> bool:
        """A plugin's code may read any weight, such as the table that ranks share out and kernels pack."""
        return type(self.config.family).__module__.startswith("vlplat.")

    @cached_property
    def _loader(self) -> ModelLoader:
        loader = self.config.family.loader(self.config.checkpoint)
        loader.needs_head = self.config.task != "embed"
        return loader

    @cached_property
    def _files(self) -> WeightFiles:
        config, checkpoint = self.config, self.config.checkpoint
        if not config.adapter:
            return config.files
        # The original formats have had one set of names.
        rename = tensor_renamer(hollow_model(load_config(checkpoint))) if config.family.has_processor else str
        return AdaptedFiles(config.files, config.adapter, self._loader, rename)

    def check_files(self) -> None:
        super().check_files()
        if self.config.files.shapes:  # a pickle's preview has none
            self._loader.check(self._files)

    def load_model(self, plan: Plan, device_specs: DeviceSpecs) -> None:
        config, load_engine = self.config, partial(self._load_engine, plan, device_specs)
        if plan.ranks:
            self._ranks = RankPool(plan.ranks)
            unread = ModelConfig(config.path, config.options, config.name, config.parts)
            loaded = self._ranks.load(load_engine, partial(_load_other_rank, unread, plan))
        else:
            loaded = [load_engine()]
        self.kernels = ", ".join(sorted({name for rank in loaded for name in rank.kernels}))
        self.notices += merged_notices(loaded)

    def _load_engine(self, plan: Plan, device_specs: DeviceSpecs) -> RankLoaded:
        ranks = self._ranks
        direction = self._score_direction() if self.config.task == "rerank" else None
        model = self.load_rank(plan, device_specs, ranks.group if ranks else ALONE)
        pools = model.pools
        blocks, window_blocks = pools.tokens // BLOCK_SIZE, pools.window_tokens // BLOCK_SIZE
        executor = (
            LeadingExecutor(model, ranks)
            if ranks
            else Executor(model.decoder, pools, model.max_running, model.step_tokens)
        )
        if self.config.task != "chat":
            executor.sample = partial(PooledRows, direction)
        self._engine = Engine(
            executor,
            Encoder(
                SharedEncode(model.encode, ranks) if ranks else model.encode,
                self.footprint.image,
                plan.encoder_patches,
                plan.feature_cache_bytes,
                len(plan.ranks) or 1,
                device_specs.vision.device,
            ),
            CacheManager(blocks, model.decoder.spec.window, window_blocks, pools.states),
            plan.max_step_tokens,
            self.send,
            overlaps=all(device.type == "cuda" for device in device_specs.devices),
            speculates=self._speculates,
        )
        return model.report()

    def _score_direction(self) -> torch.Tensor:
        """A hidden state's product with it is the difference of the two answers' logits."""
        assert self.config.family.pooling
        tokens = []
        for answer in self.config.family.pooling.answers:
            if (token := self.prompt_builder.tokenizer.token_id(answer)) is None:
                raise launch_error(
                    f"A reranker needs {answer!r} as one token, and this tokenizer lacks it. "
                    "Give --task what the model was trained for."
                )
            tokens.append(token)
        self._loader.check(self._files)  # which names a missing head
        yes, no = self._loader.head_rows(self._files, tokens)
        return yes - no

    def read_model(self, device_specs: DeviceSpecs, shard: Shard) -> NativeModel:
        load = partial(self._loader.load, self._files, defers=self._is_built_in)
        if self.config.options.quantize != "int4":
            return load(device_specs, shard)
        if self.config.scheme:
            model = load(device_specs, shard)
            return replace(model, notices=[*model.notices, _UNCALIBRATED])
        rounded = RoundedLayers(self.config, load, lambda: self.prompt_builder, device_specs)
        rounded.prepare()
        return rounded.attached_to(load(device_specs, shard))

    def load_rank(self, plan: Plan, device_specs: DeviceSpecs, group: RankGroup) -> RankModel:
        config = self.config
        model = self.read_model(device_specs, group.shard)
        ends = model.ends
        kernels = {
            device_spec: choose_kernels(device_spec, config.options.quantize)
            for device_spec in device_specs.distinct
        }
        for chosen in kernels.values():
            chosen.group = group
        audit(
            module_tensors(
                ends.vision,
                lambda _, t: (device_specs.embeddings if t is ends.embedding else device_specs.vision).device,
            )
        )
        kernels[device_specs.vision].tune_encoder(ends.vision, ends.unread)
        load, patches = config.family.image_load(config.checkpoint), plan.encoder_patches
        vision = VisionRunner(config.family, ends, kernels[device_specs.vision], load, patches)
        system.release_freed_memory()
        decoder = Decoder(model, device_specs, kernels, has_head=config.task == "chat")
        self._files.close()
        audit(decoder.tensors())
        system.release_freed_memory()

        pools = PoolSizes(plan.kv_cache_tokens, plan.window_cache_tokens, plan.state_slots)
        return RankModel(
            decoder,
            vision,
            pools,
            plan.max_running_requests,
            plan.max_step_tokens,
            [*kernels.values()],
            model.notices,
        )

    def close(self) -> None:
        super().close()
        if self._ranks:
            self._ranks.close()

    async def prepare(self, request: ChatRequest) -> Job:
        if (pooling := request.pooling) and (form := self.config.family.pooling):
            if (pooling.dimensions or 0) > (most := self.footprint.hidden):
                message = f"{self.config.name}'s embeddings have {most:,} dimensions. Lower dimensions."
                raise VlplatError(message, param="dimensions")
            request = replace(request, messages=form.messages(request.messages, pooling), max_tokens=1)
        return await super().prepare(request)

    def _warm_up_request(self) -> ChatRequest:
        if (task := self.config.task) == "chat":
            return warm_up_request()
        return replace(warm_up_request(), pooling=Pooling(task), max_tokens=1)

    def submit(self, request_id: str, job: Job) -> None:
        job.answer.clock.enter("waiting")
        self.inbox.put(partial(self._engine.add, job))

    def abort(self, request_id: str) -> None:
        self.inbox.put(partial(self._engine.drop, request_id))

    def stats(self) -> dict[str, int]:
        pixels = {"pixel_bytes": self.inputs.stats()["pixel_bytes"]}
        return self._engine.stats() | pixels | (self._ranks.stats() if self._ranks else {})

    def share_cores(self, count: int) -> None:
        (self._ranks.share_cores if self._ranks else super().share_cores)(count)

    @torch.inference_mode()
    def serve(self) -> None:
        if self._ranks:
            use_device(self._ranks.group.device)
        while True:
            while not self._engine.busy or not self.inbox.empty():
                if (command := self.inbox.get()) is None:
                    return
                command()
            hardware.use_all_cores()
            self._engine.step()


def _load_other_rank(config: ModelConfig, plan: Plan, group: RankGroup) -> RankModel:
    """It runs in that rank's process."""
    return NativeBackend(config).load_rank(plan, DeviceSpecs.of(plan, group.shard.rank), group)


def _quantised_twin(config: ModelConfig, loader: ModelLoader) -> Sizes:
    """The catalogue's entry that a refusal can offer in this checkpoint's place."""
    shape = len(loader.spec.layers), loader.spec.hidden
    alike = [
        entry
        for entry in config.family.quantised
        if config.checkpoint.model_type in entry.model_types and (entry.layers, entry.hidden) == shape
    ]
    if config.scheme or not alike:
        return {}
    hub_ids = {entry.ref: entry.hub_id for _, entry in load_registry().catalogue}

    def resemblance(entry: Quantised) -> int:
        """Several generations share a shape, and only the folder's name can hint at which this is."""
        name = hub_ids[entry.ref].rpartition("/")[2]
        return SequenceMatcher(None, name, str(config.path), False).find_longest_match().size

    return twin_sizes(loader, max(alike, key=resemblance))
