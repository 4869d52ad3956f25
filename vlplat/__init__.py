"""vlplat serves vision-language models. This module is the public face of its SDK."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlplat.client.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Lazy, because `vlplat --help` and every helper process import this package first.
        if name[:1].isupper() or name == "__all__":
            return getattr(import_module("vlplat.client.public"), name)
        raise AttributeError(f"module 'vlplat' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *import_module("vlplat.client.public").__all__})
