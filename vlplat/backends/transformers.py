"""transformers' own `generate`, one request at a time. It is the oracle for the native engine."""

from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from vlplat.backends import hardware
from vlplat.backends.base import Job, Subject
from vlplat.backends.dispatch import audit_model, module_map, run_in_place
from vlplat.backends.serial import SerialBackend
from vlplat.models.pretrained import blocks_of, hollow_model, load_config, load_model, to_site
from vlplat.models.processor_prompter import ProcessorPrompter
from vlplat.models.sizes import Sizes, transformers_sizes
from vlplat.protocol.errors import launch_error


class TransformersBackend(SerialBackend):
    @classmethod
    def refusal(cls, subject: Subject) -> str | None:
        if not subject.family.has_processor:
            return "it is not in transformers format"
        config = load_config(subject.checkpoint)
        stated = any(
            getattr(part, "quantization_config", None) for part in (config, config.get_text_config())
        )
        # Faced with a scheme that it does not know, transformers reads the weights as ordinary ones.
        known = {*AUTO_QUANTIZATION_CONFIG_MAPPING, "bitsandbytes"}
        if subject.scheme and not (stated and subject.scheme.method in known):
            return f"it does not read these {subject.scheme} weights"
        return None

    @classmethod
    def sizes(cls, subject: Subject) -> Sizes:
        sizes = transformers_sizes(subject.checkpoint, subject.scheme)
        return sizes | {
            "batches": False,
            "splits": len(sizes["layers"]) > 1,
            "spills": subject.scheme is None,
        }

    def _load(self) -> None:
        setup = self._setup
        assert isinstance(setup.prompter, ProcessorPrompter)  # `refusal` saw to that
        self._prompter = setup.prompter
        device_map = module_map(hollow_model(load_config(setup.checkpoint)), setup.sites)
        config = load_config(setup.checkpoint)
        try:
            self._model = load_model(
                setup.checkpoint.folder, config, device_map, setup.sites.embeddings.dtype
            )
        except (ImportError, RuntimeError, ValueError, LookupError, TypeError) as error:
            if setup.scheme is None or hardware.is_out_of_memory(error):
                raise
            raise launch_error(
                f"transformers cannot load these {setup.scheme} weights here: {error} The native backend "
                "reads 4-bit AWQ and GPTQ, for the architectures that it runs."
            ) from error
        run_in_place(self._model, device_map)
        audit_model(self._model, device_map)
        # `Answer` samples and stops, so `generate` must hand over raw logits and do neither.
        own = self._model.generation_config
        kept = ("bos_token_id", "decoder_start_token_id", "pad_token_id")
        self._model.generation_config = GenerationConfig(**{name: getattr(own, name) for name in kept})
        for block in blocks_of(self._model):
            block.register_forward_pre_hook(self._stop_if_aborted)

    @torch.inference_mode()
    def _generate(self, job: Job) -> None:
        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            forced = torch.full_like(logits, -torch.inf)
            forced[0, self._next_token(job, logits[0].float().cpu())] = 0
            return forced

        def finished(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([job.answer.finished], device=ids.device)

        self._model.generate(
            **to_site(self._prompter.model_inputs(job.prompt), self._setup.sites.embeddings),
            max_new_tokens=job.answer.max_tokens,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
        if not job.answer.finished:
            raise RuntimeError("generate returned before the answer was complete")
