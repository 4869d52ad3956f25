"""What the replicas of one worker share, its cores among them."""

from dataclasses import dataclass, field
from pathlib import Path

from vlplat import system
from vlplat.cluster.rpc.ports import PortRange
from vlplat.cluster.worker.planning import Planner
from vlplat.cluster.worker.reservations import Reservations
from vlplat.protocol import settings
from vlplat.protocol.models import Launch

_CHOICES_OF_CODE = {"revision", "lora", "processor", "backend", "trust_remote_code"}
_CHOICES_OF_CODE |= {"pins", "remote_python", "engine_python", "engine_args"}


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
        """The operator's own model keeps its leave through an update that chooses no other code."""
        own = self.own_launch
        return self.allow_remote_code or bool(own and _code_of(own) == _code_of(launch))

    def planner_for(self, launch: Launch) -> Planner:
        is_own = self.allows_code(launch) and not self.allow_remote_code
        return Planner(self.reservations, allow_remote_code=True) if is_own else self.planner


def _code_of(launch: Launch) -> tuple[object, ...]:
    return launch.name, launch.source, launch.options.model_dump(include=_CHOICES_OF_CODE)
