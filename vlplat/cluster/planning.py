"""Planning a launch without making it. torch stays in a helper process."""

import asyncio
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from vlplat import system
from vlplat.cluster.devices import host_device
from vlplat.cluster.ledger import Ledger
from vlplat.models.download import obtain_config
from vlplat.placement.footprint import Footprint
from vlplat.placement.planner import make_plan
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions
from vlplat.protocol.placement import HOST, Device, Plan

_HELPER_SECONDS = 300.0
# The rest change no size, and the planner refuses them where the backend has no use for them.
_MEASURED_OPTIONS = {"backend", "trust_remote_code", "chat_template", "engine_args"}


class Planner:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._footprints: LRUCache[str, Footprint] = LRUCache(64)
        self._measuring = asyncio.Lock()  # a helper takes most of a gigabyte

    async def plan(self, source: str, options: LaunchOptions, assumed: Sequence[Device] = ()) -> Plan:
        model = await self._measure(await obtain_config(source), options)
        if not assumed:
            return await self._ledger.plan(model, options)
        devices = list(assumed)
        if HOST not in (device.name for device in devices):
            host = host_device()
            shared = sum(device.total_bytes for device in devices if device.name == "mps")
            devices.append(host.model_copy(update={"free_bytes": host.total_bytes + shared}))
        return await asyncio.to_thread(make_plan, model, devices, options)

    async def _measure(self, folder: Path, options: LaunchOptions) -> Footprint:
        request = {"folder": str(folder), "options": options.model_dump(include=_MEASURED_OPTIONS)}
        listed = (folder if folder.is_dir() else folder.parent).iterdir()
        files = sorted((path.name, path.stat().st_mtime_ns) for path in listed if path.is_file())
        key = repr((request, files))
        async with self._measuring:
            if key not in self._footprints:
                self._footprints[key] = Footprint.model_validate(await ask_helper("measure", request))
            return self._footprints[key]


async def ask_helper(task: str, request: object, variables: dict[str, str] | None = None) -> Any:
    """See `vlplat.backends.helper`."""
    pipe = asyncio.subprocess.PIPE
    command = system.python_module("vlplat.backends.helper", task)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | (variables or {})
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        output, errors = await asyncio.wait_for(
            process.communicate(json.dumps(request).encode()), _HELPER_SECONDS
        )
    except TimeoutError:
        output, errors = b"", f"It took more than {_HELPER_SECONDS:g} s.".encode()
    finally:
        if process.returncode is None:
            process.kill()
        code = await process.wait()
    if code != 0 or not output:
        last = "".join(errors.decode(errors="replace").strip().splitlines()[-1:])
        message = (
            f"The process that imports torch {system.describe_exit(code)}: {last} Check the installation."
        )
        raise VlplatError(message, 500, "internal_error")
    reply = json.loads(output.splitlines()[-1])
    if "error" in reply:
        raise VlplatError(*reply["error"])
    return reply["result"]
