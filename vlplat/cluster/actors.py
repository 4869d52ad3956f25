"""xoscar, imported without torch."""

import sys

# xoscar imports torch wherever it is installed, for a tensor serializer that we never use.
_mask_torch = "torch" not in sys.modules
if _mask_torch:
    sys.modules["torch"] = None  # type: ignore[assignment]
try:
    import xoscar as xo
    import xoscar.backends.indigen.pool
    import xoscar.serialization
finally:
    if _mask_torch:
        del sys.modules["torch"]

# What a call raises when its peer's process has gone.
PEER_GONE: tuple[type[Exception], ...] = (xo.ServerClosed, xo.ActorNotExist, ConnectionError)

__all__ = ["PEER_GONE", "xo"]
