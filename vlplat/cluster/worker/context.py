"""What the replicas of one worker share, its cores among them."""

from dataclasses import dataclass, field
from pathlib import Path

from vlplat import system
from vlplat.cluster.rpc.ports import PortRange
from vlplat.cluster.worker.planning import Planner
from vlplat.cluster.worker.reservations import Reservations
from vlplat.protocol import settings
from vlplat.protocol.models import Launch


class CoreAllocator:
    """More threads than cores is far slower than fewer: each operator waits for its slowest thread."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._busy: set[str] = set()

    def note(self, replica_id: str, is_busy: bool) -> None:
        (self._busy.add if is_busy else self._busy.discard)(replica_id)

    def share(self, replica_id: str) -> int:
        """An idle replica is given what it would have if it began now, and takes nothing from the others."""
        sharers = sorted(self._busy | {replica_id})
        each, spare = divmod(self._count, len(sharers))
        return max(1, each + (sharers.index(replica_id) < spare))


@dataclass
class WorkerContext:
    host: str  # that replicas listen on
    advertised: str  # that gateways reach them at
    scratch: Path
    allow_remote_code: bool
    stall_seconds: float = field(default_factory=settings.stall_timeout)
    drain_seconds: float = field(default_factory=settings.drain_timeout)
    own_launch: Launch | None = None  # of `vlplat serve MODEL`: the operator's, with its log on the terminal
    ports: PortRange | None = None  # None: any

    def __post_init__(self) -> None:
        self.reservations = Reservations()
        self.planner = Planner(self.reservations, self.allow_remote_code)
        self.cores = CoreAllocator(system.usable_cores())

    def allows_code(self, launch: Launch) -> bool:
        return self.allow_remote_code or launch == self.own_launch

    def planner_for(self, launch: Launch) -> Planner:
        return (
            Planner(self.reservations, allow_remote_code=True) if launch == self.own_launch else self.planner
        )
