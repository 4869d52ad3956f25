"""Which of a repository's files a launch needs."""

from collections.abc import Collection
from fnmatch import fnmatch

from vlplat.models.checkpoint import GPTQ_WEIGHTS
from vlplat.protocol.errors import VlplatError

METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
CODE = ["*.py", "*.ttf"]  # for the remote-code backend; bundled code has been seen to need its font


def wanted_files(source: str, names: Collection[str], config_only: bool) -> list[list[str]]:
    """In stages, each to be finished before the next begins."""
    if "config.json" not in names:
        if any(name.endswith(".gguf") for name in names):
            raise VlplatError(
                f"{source} holds GGUF files, which vlplat does not download. Fetch one and its mmproj into a "
                "folder, and launch that .gguf file."
            )
        raise VlplatError(f"{source} has no config.json. Launch a checkpoint in transformers format.")

    def matching(*patterns: str) -> list[str]:
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]

    if config_only:  # with the code, since a backend looks for it
        return [matching("*config.json", "*.py")]
    weights = matching("model*.safetensors") or matching("pytorch_model*.bin") or matching(GPTQ_WEIGHTS)
    # Metadata first: a folder that has all its weights then has everything.
    return [stage for stage in (matching(*METADATA, *CODE), weights) if stage]
