"""A supervisor and one worker, in this process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from vlplat.cluster.actors import xo
from vlplat.cluster.supervisor import SupervisorActor
from vlplat.cluster.worker import WorkerActor


@asynccontextmanager
async def local_cluster(allow_remote_code: bool) -> AsyncIterator[Any]:
    """Gives the supervisor's reference. Every replica has ended when the block is left."""
    # xoscar's own recovery would bring back an empty process; restarts are the reconciler's.
    pool = await xo.create_actor_pool("127.0.0.1:0", n_process=0, auto_recover=False)
    async with pool:
        address = pool.external_address
        supervisor = await xo.create_actor(SupervisorActor, address=address, uid=SupervisorActor.UID)
        worker = await xo.create_actor(
            WorkerActor, pool, supervisor, allow_remote_code, address=address, uid=WorkerActor.UID
        )
        try:
            yield supervisor
        finally:
            await xo.destroy_actor(worker)
