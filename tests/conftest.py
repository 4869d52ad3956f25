import functools
import os
import runpy
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.published import WRITERS, shared_folder

# These go first, so that no process is left to finish one alone.
LONGEST_FILES = {
    "test_families",
    "test_lifecycle",
    "test_llamacpp",
    "test_pull",
    "test_real_smolvlm",
    "test_remote_code",
    "test_reset",
    "test_restarts",
    "test_watching",
}

# Triton reads this when it is imported. Where there is a GPU, its kernels are tested there instead.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--part", metavar="N/COUNT", help="Run one of COUNT parts of the files. N wraps round.")
    parser.addoption("--record-surface", action="store_true", help="Record additions to the public surface.")


@pytest.hookimpl(trylast=True)  # after the markers have selected
def pytest_collection_modifyitems(config, items):
    if part := config.getoption("part"):
        number, count = map(int, part.split("/"))
        chosen = sorted({item.path for item in items})[number % count :: count]
        items[:] = [item for item in items if item.path in chosen]
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < (gpus := marker.args[0] if marker.args else 1):
            pytest.skip(f"it needs {gpus} CUDA GPU{'s' * (gpus > 1)}")


@pytest.fixture(autouse=True)
def few_image_workers(request):
    """On a GPU, each test's model would start a process for nearly every core, and each imports torch."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("gpu"):
            patch.setattr("vlplat.placement.search.MOST_IMAGE_WORKERS", 2)
        yield


@pytest.fixture(scope="session", autouse=True)
def rounded_weights(tmp_path_factory):
    """Models that run in the tests' own process leave none in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("int4")
        patch.setattr("vlplat.protocol.settings.rounded_weights", lambda: folder)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind)` is the folder of a tiny checkpoint of that architecture. Copy it before changing it."""
    from tests.support.original import RECIPES
    from tests.support.tiny import build

    root = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda kind: RECIPES.get(kind, functools.partial(build, kind))(root / kind))


@pytest.fixture(scope="session")
def smolvlm():
    """The real SmolVLM-256M-Instruct."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"]))


@pytest.fixture(scope="session")
def shared():
    return shared_folder()


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published(name)` is the folder of a published model's configs. It skips where those need ../shared."""

    @functools.cache
    def folder(name):
        if name not in WRITERS:
            return shared_folder() / "checkpoints" / name
        WRITERS[name](written := tmp_path_factory.mktemp("published") / name)
        return written

    return folder


@pytest.fixture(scope="session")
def site(tmp_path_factory, tiny):
    """One server for the tests that leave it running. It serves a tiny Qwen3-VL as "tiny", in float32."""
    from tests.support.server import Site

    (pictures := tmp_path_factory.mktemp("home") / "pictures").mkdir()
    with Site(pictures.parent) as site, site.serving("--allow-private-urls", "--media-dir", pictures):
        site.launch(tiny("qwen3_vl"), "tiny", devices="cpu", dtype="float32")
        yield site


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """`reference(case)` is the folder of a tiny checkpoint in a real format, with a real tokenizer."""
    root = tmp_path_factory.mktemp("reference")

    @functools.cache
    def folder(case):
        runpy.run_path(str(shared_folder() / "reference" / "build.py"))["build"](case, root / case)
        return root / case

    return folder
