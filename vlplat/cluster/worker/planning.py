"""Planning a launch without making it. torch stays in a helper process."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache, TTLCache

from vlplat import system
from vlplat.cluster.worker.devices import host_device
from vlplat.cluster.worker.reservations import Reservations
from vlplat.models.checkpoint import Checkpoint
from vlplat.models.hub.gather import Gathered, check_whole, gather
from vlplat.models.hub.obtain import find_local, obtain_preview
from vlplat.models.hub.repository import HubRef, Snapshot
from vlplat.models.parts import Parts
from vlplat.placement.footprint import Footprint
from vlplat.placement.planner import make_plan
from vlplat.protocol.errors import VlplatError, launch_error, remote_code_forbidden
from vlplat.protocol.launch import OF_ANSWERS
from vlplat.protocol.models import REMOTE_CODE, LaunchOptions
from vlplat.protocol.placement import HOST, Device, Plan

LIBRARY_VARIABLES = {
    "HF_HUB_OFFLINE": "1",  # every file is on disk by then
    "USE_HUB_KERNELS": "NO",  # on a GPU, transformers would fetch kernels from the hub
    "TORCH_DISABLE_NATIVE_JIT": "1",  # torch would run RoPE's product in Triton, which needs a C compiler
}
_HELPER_SECONDS = 300.0
_PREVIEW_SECONDS = 60.0  # the dashboard plans again at each change of an option
# The rest change nothing that a backend examines, and the planner refuses them where it has no use for them.
_MEASURED_OPTIONS = {"backend", "quantize", "trust_remote_code", "chat_template", "lora"}
_MEASURED_OPTIONS |= {"engine_args", "engine_python", "pins", "task", *OF_ANSWERS}
NO_WEIGHTS = "The folder has no weights, so this plan rests on its config alone. A launch needs them."


class Planner:
    def __init__(self, reservations: Reservations, allow_remote_code: bool) -> None:
        self._reservations, self._allow_remote_code = reservations, allow_remote_code
        self._footprints: LRUCache[str, Footprint] = LRUCache(64)
        self._previews: TTLCache[HubRef, Snapshot] = TTLCache(64, _PREVIEW_SECONDS)
        self._measuring = asyncio.Lock()  # a helper takes most of a gigabyte

    def check_allowed(self, options: LaunchOptions) -> None:
        if options.backend == REMOTE_CODE and not self._allow_remote_code:
            raise remote_code_forbidden()
        if options.chooses_code and not self._allow_remote_code:
            raise remote_code_forbidden("what a launch chooses with --engine-python, --engine-arg or --pin")
        if (python := options.engine_python) and not (Path(python).is_absolute() and shutil.which(python)):
            raise launch_error(
                f"--engine-python {python} is no program on this worker. Give the whole path of a Python "
                "that has vLLM."
            )

    async def plan(
        self, source: str, options: LaunchOptions, assumed: Sequence[Device] = (), replicas: int = 1
    ) -> Plan:
        """`assumed` is another machine, whose disk and whose server's settings are not known."""
        if not assumed:
            self.check_allowed(options)

        async def fetch(ref: HubRef) -> Snapshot:
            local = await asyncio.to_thread(find_local, ref, options.trust_remote_code)
            snapshot = local or self._previews.get(ref)
            if snapshot is None or not (local or snapshot.path.exists()):  # `vlplat rm` deletes previews
                snapshot = await obtain_preview(ref)
                if not snapshot.disk_refusal:  # or freeing the disk would seem to change nothing
                    self._previews[ref] = snapshot
            return snapshot

        gathered = await gather(HubRef(source, options.revision), options, fetch)
        return await self.plan_parts(gathered, options, assumed, replicas)

    async def plan_parts(
        self,
        gathered: Gathered,
        options: LaunchOptions,
        assumed: Sequence[Device] = (),
        replicas: int = 1,
        without: Sequence[str] = (),
    ) -> Plan:
        path = gathered.parts.model
        with gathered.naming_sources():
            is_config_alone = (path / "config.json").is_file() and Checkpoint(path).has_no_weights()
            if not is_config_alone:
                await asyncio.to_thread(check_whole, gathered.parts)
            model = await self._measure(gathered.parts, options, not is_config_alone)
        if assumed:
            plan = await asyncio.to_thread(make_plan, model, _with_host(assumed), options, replicas)
        elif model.runs_bundled_code and not self._allow_remote_code:
            raise remote_code_forbidden()
        else:
            plan = await self._reservations.plan(model, options, replicas=replicas, without=without)
        if plan.fits and gathered.disk_refusal and not assumed:
            plan.fits, plan.fitting_replicas, plan.refusal = False, 0, gathered.disk_refusal
        plan.notices += [NO_WEIGHTS] * is_config_alone
        return plan

    async def _measure(self, parts: Parts, options: LaunchOptions, is_whole: bool) -> Footprint:
        measured = options.model_dump(include=_MEASURED_OPTIONS)
        request = {"parts": parts.model_dump(mode="json"), "options": measured, "is_whole": is_whole}
        folders = [parts.model if parts.model.is_dir() else parts.model.parent, *parts.processors]
        listed = (path for folder in folders for path in folder.iterdir())
        files = sorted((path.name, path.stat().st_mtime_ns) for path in listed if path.is_file())
        key = repr((request, files))
        async with self._measuring:
            if key not in self._footprints:
                with tempfile.TemporaryDirectory() as scratch:  # the helper ends without cleaning up
                    reply = await ask_helper("measure", request, {"TMPDIR": scratch})
                self._footprints[key] = Footprint.model_validate(reply)
            return self._footprints[key]


def _with_host(assumed: Sequence[Device]) -> list[Device]:
    if HOST in (device.name for device in assumed):
        return list(assumed)
    host, shared = host_device(), sum(device.total_bytes for device in assumed if device.name == "mps")
    return [*assumed, host.model_copy(update={"free_bytes": host.total_bytes + shared})]


async def ask_helper(task: str, request: object, variables: dict[str, str] | None = None) -> Any:
    """See `vlplat.backends.helper`."""
    pipe = asyncio.subprocess.PIPE
    command = system.python_module("vlplat.backends.helper", task)
    environment = system.python_environment() | LIBRARY_VARIABLES | (variables or {})
    process = await asyncio.create_subprocess_exec(
        *command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        async with asyncio.timeout(_HELPER_SECONDS):
            output, errors = await process.communicate(json.dumps(request).encode())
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
