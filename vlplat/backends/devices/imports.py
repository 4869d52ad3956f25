"""Keeping out of a replica's memory what its machine has no use for."""

import sys
from importlib import import_module

import torch


def skip_triton_without_gpus() -> None:
    """transformers imports torch's compiler, and that imports Triton where it can: 70 MiB."""
    if "triton" in sys.modules or torch.cuda.device_count():
        return
    sys.modules["triton"] = None  # type: ignore[assignment]
    try:
        import_module("torch._dynamo")
    finally:
        del sys.modules["triton"]
