"""A launch as Xinference's client writes it, translated to ours."""

import re
from typing import Any, ClassVar, Literal

from pydantic import Field

from vlplat.gateway.validation import Body
from vlplat.models.registry import MODELSCOPE, load_registry, unknown_model
from vlplat.protocol.errors import VlplatError

_WEIGHTS = {"awq": ("awq",), "gptq": ("gptq", "int4")}  # how the catalogue marks them
_TASKS = {"embedding": "embed", "rerank": "rerank"}


class XinferenceFields(Body):
    neutral: ClassVar = {"n_worker": (1,), "enable_virtual_env": (False,), "envs": ({},)}

    model_name: str = Field(description="A catalogue entry or alias, a hub id, or a folder on the server.")
    model_uid: str | None = Field(None, description="The name to serve it under.")
    model_type: Literal["LLM", "embedding", "rerank"] = Field("LLM", description="The last two set task.")
    model_engine: str | None = Field(None, description="Xinference's word for backend.")
    model_path: str | None = Field(None, description="A folder, in place of what model_name stands for.")
    model_size_in_billions: float | str | None = Field(None, description="Picks the catalogue entry.")
    model_format: Literal["pytorch", "awq", "gptq"] = Field(
        "pytorch", description="Picks the catalogue entry."
    )
    quantization: str | None = Field(None, description='"none", or "Int4" with awq and gptq.')
    download_hub: Literal["huggingface", "modelscope"] = "huggingface"
    n_gpu: Literal["auto"] | int | None = Field("auto", description="The first so many GPUs; 0 is the CPU.")
    gpu_idx: int | list[int] | None = None
    request_limits: int | None = Field(None, description="Xinference's word for max_queue.")

    def ref(self) -> str:
        wanted = "none" if self.model_format == "pytorch" else "int4"
        if (self.quantization or wanted).lower() != wanted:
            raise VlplatError(
                f"With the model_format {self.model_format}, quantization can only be {wanted!r}.",
                400,
                "unsupported_parameter",
                "quantization",
            )
        if self.model_path:
            return self.model_path
        prefix = MODELSCOPE if self.download_hub == "modelscope" else ""
        return prefix + self._catalogue_entry()

    def name(self) -> str | None:
        """Xinference serves a model under the name that it was asked for."""
        if self.ref() not in (self.model_name, MODELSCOPE + self.model_name) and self.model_uid is None:
            return self.model_name.rpartition("/")[2]
        return self.model_uid

    def options(self) -> dict[str, Any]:
        gpus = [self.gpu_idx] if isinstance(self.gpu_idx, int) else self.gpu_idx
        if gpus is None and isinstance(self.n_gpu, int):
            gpus = list(range(min(self.n_gpu, 64)))
        task = _TASKS.get(self.model_type)
        engine = self.model_engine and self.model_engine.lower().replace(".", "")
        options = {
            "task": task,
            "backend": None if task and engine == "sentence_transformers" else engine,  # their default
            "devices": None if gpus is None else ",".join(f"cuda:{gpu}" for gpu in gpus) or "cpu",
            "max_queue": self.request_limits,
        }
        return {name: value for name, value in options.items() if value is not None}

    def _catalogue_entry(self) -> str:
        """Such as `qwen2.5-vl-instruct`, 7 and awq, which is `qwen2.5-vl:7b-awq`."""
        size, marks = self.model_size_in_billions, _WEIGHTS.get(self.model_format)
        stem = re.sub(r"-instruct$", "", self.model_name.lower())
        entries = [entry for _, entry in load_registry().catalogue]
        by_hub_name = (own.ref for own in entries if own.hub_id.rpartition("/")[2].lower() == stem)
        if self.model_type in _TASKS and not marks:  # these have their size in their names
            return next(by_hub_name, self.model_name)
        series = [entry.ref for entry in entries if entry.ref.partition(":")[0] == stem]
        is_xinferences = self.model_engine or stem != self.model_name.lower()
        is_series = is_xinferences and any(":" in ref for ref in series)
        if not is_series and size is None and marks is None:
            return self.model_name
        billions = f"{size:g}" if isinstance(size, float) else (size or "").replace("_", ".")
        for ref in series:
            words = ref.partition(":")[2].split("-")
            stated = [word for word in words if re.fullmatch(r"[0-9.]+[bm]", word)]
            packed = [word for word in words if any(word in own for own in _WEIGHTS.values())]
            has_size = not billions or stated[:1] in ([], [f"{billions}b"])
            if has_size and (set(packed) & set(marks) if marks else not packed):
                return ref
        raise unknown_model(
            f"The catalogue has no {self.model_name[:80]!r} of that size and format. Give model_name as "
            "`vlplat models` lists it, or as a hub id, with no model_size_in_billions or model_format."
        )
