import functools
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind)` is the folder of a tiny checkpoint of that architecture. Copy it before changing it."""
    from tests.support.tiny import build

    root = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda kind: build(kind, root / kind))


@pytest.fixture(scope="session")
def smolvlm():
    """The real SmolVLM-256M-Instruct."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"]))


@pytest.fixture(scope="session")
def shared():
    """Reference checkpoints and real configs, which are other people's data and so not in this repository."""
    if not (SHARED / "reference").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("../shared/reference is not beside the checkout")
    return SHARED
