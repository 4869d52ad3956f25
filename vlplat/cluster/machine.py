"""What the replicas of one worker share."""

from typing import Any

from vlplat.cluster.ledger import Ledger
from vlplat.cluster.planning import Planner


class Machine:
    def __init__(self, pool: Any, allow_remote_code: bool) -> None:
        self.pool, self.allow_remote_code = pool, allow_remote_code
        self.ledger = Ledger()
        self.planner = Planner(self.ledger)
