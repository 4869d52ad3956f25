"""A decoder's 4-bit layers: from the disk where they are there, and otherwise calibrated and put there."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from filelock import Timeout

from vlplat import system
from vlplat.backends import heartbeat
from vlplat.backends.config import ModelConfig
from vlplat.backends.devices import hardware
from vlplat.backends.native.calibration.cache import DamagedLayerError, LayerCache, identity
from vlplat.backends.native.calibration.calibrator import Calibrator
from vlplat.models.loader.base import NativeModel
from vlplat.models.loader.device_spec import DeviceSpec, DeviceSpecs
from vlplat.models.prompt.builder import PromptBuilder
from vlplat.models.weights.projection import CPU

logger = logging.getLogger(__name__)

_VERSION = 3  # of the rounding, of which matrices it spares, and of its files
_TEXT = Path(__file__).with_name("text.txt")
_MOST_TOKENS = 2048
_WAIT_SECONDS = 0.5


class RoundedLayers:
    """They are of the whole model, so every --tp, device and dtype reads the same ones."""

    def __init__(
        self,
        config: ModelConfig,
        load: Callable[[DeviceSpecs], NativeModel],
        prompt_builder: Callable[[], PromptBuilder],
        device_specs: DeviceSpecs,
    ) -> None:
        self._load, self._prompt_builder, self._text = load, prompt_builder, _TEXT.read_text("utf-8")
        self._devices = [own.device if own.device.type == "cuda" else CPU for own in device_specs.layers]
        self._cache, self._calibrating = LayerCache(_key(config, self._text)), threading.Lock()
        self._checkpoints = list(filter(None, [config.parts.model, config.parts.adapter]))
        self._is_unwritable = False
        self._notices: list[str] = []

    def prepare(self) -> None:
        """Before the model loads, while its memory is free. What cannot be saved is rounded as it loads."""
        if self._missing():
            try:
                self._take_lock()
                try:
                    self._write_missing()
                finally:
                    self._cache.lock.release()
            except OSError as error:
                self._is_unwritable = True
                self._note(
                    f"The 4-bit weights cannot be saved in {self._cache.folder.parent} "
                    f"({error.strerror or error}), so every launch rounds them again. Make room there, or "
                    "set VLPLAT_HOME to a writable folder."
                )
        self._cache.mark_used(self._checkpoints)
        if not self._is_unwritable and vars(self).pop("_calibrator", None):
            system.release_freed_memory()
            for device in set(self._devices):
                hardware.release_cached_memory(device)

    def attached_to(self, model: NativeModel) -> NativeModel:
        """Its notices grow while its layers load."""
        self._notices[:0] = model.notices
        layers = [replace(own, read_rounded=partial(self._layer, i)) for i, own in enumerate(model.layers)]
        return replace(model, layers=layers, notices=self._notices)

    @cached_property
    def _calibrator(self) -> Calibrator:
        host = DeviceSpec(CPU, torch.float32)
        model = self._load(DeviceSpecs(host, host, [host] * len(self._devices), host))
        token_ids = self._prompt_builder().raw_prompt(self._text, True).token_ids
        return Calibrator(model, token_ids[: min(_MOST_TOKENS, model.spec.context)], self._devices)

    def _missing(self) -> list[int]:
        missing = []
        for index in range(len(self._devices)):
            try:
                self._cache.check(index)
            except (OSError, DamagedLayerError) as error:
                missing.append(index)
                if isinstance(error, DamagedLayerError):
                    self._note_lost(error)
        return missing

    def _take_lock(self) -> None:
        """Its holder is another rank or replica, which has a watchdog of its own."""
        self._cache.folder.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                self._cache.lock.acquire(_WAIT_SECONDS)
                return
            except Timeout:
                heartbeat.note_loading(self._cache.count() / len(self._devices))

    def _write_missing(self) -> None:
        for index in self._missing():  # again, since the lock's last holder may have written them
            logger.info("Rounding layer %d of %d to 4 bits", index + 1, len(self._devices))
            self._cache.write(index, self._round(index))

    def _layer(self, index: int) -> dict[str, torch.Tensor]:
        """On a loader's thread."""
        try:
            return self._cache.read(index)
        except (OSError, DamagedLayerError) as error:
            if not self._is_unwritable:  # it was there a moment ago
                self._note_lost(error)
        try:
            return self._round(index)
        finally:
            hardware.use_one_core()

    def _round(self, index: int) -> dict[str, torch.Tensor]:
        with self._calibrating:
            hardware.use_all_cores()
            tensors = self._calibrator.round_layer(index)
            system.release_freed_memory()
            heartbeat.note_loading((index + 1) / len(self._devices))
            return tensors

    def _note_lost(self, error: Exception) -> None:
        logger.warning("A saved layer cannot be used: %s", error)
        self._note(
            f"Some of the 4-bit weights saved in {self._cache.folder} were damaged or removed, so they were "
            "rounded again."
        )

    def _note(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.append(notice)


def _key(config: ModelConfig, text: str) -> str:
    checkpoint, adapter = config.checkpoint, config.adapter
    files = [*checkpoint.weight_files(), *(adapter.folder.weight_files() if adapter else ())]
    tokenizers = [str(folder) for folder in config.parts.processors]
    return identity(files, _VERSION, text, checkpoint.config, adapter and adapter.folder.config, tokenizers)
