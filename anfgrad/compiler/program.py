"""What the compiler gives: a schedule to run, and how it came about."""

from dataclasses import dataclass

from anfgrad.backend_xla.offload.schedule import OffloadingSchedule
from anfgrad.backend_xla.offload.transfers import Transfers
from anfgrad.backend_xla.schedule import Schedule
from anfgrad.backend_xla.traffic import bytes_communicated
from anfgrad.compiler.budget import Budget, show_bytes
from anfgrad.compiler.stages import Optimised, Stage
from anfgrad.ir.analysis.cost import Costs
from anfgrad.ir.graph import Graph


@dataclass(frozen=True)
class Distribution:
    """What `explain` says of a step on a mesh. Bytes are those of one device."""

    strategy: dict[str, str]
    state_bytes: int  # Of the inputs other than the batch.
    buckets: list[int]
    _description: str
    _schedule: Schedule

    @property
    def communicated_bytes(self) -> int:
        launches = [launch.executable for launch in self._schedule.launches()]
        sent = {each: bytes_communicated(each.compiled) for each in set(launches)}
        return sum(sent[each] for each in launches)

    def __str__(self) -> str:
        peak = show_bytes(self._schedule.peak_bytes)
        count = len(self.buckets)
        buckets = f", with gradients in {count} bucket{'s' * (count > 1)}" if count else ""
        return (
            f"{self._description}\n"
            f"each device holds {show_bytes(self.state_bytes)} of weights and state, "
            f"and {peak} at its peak\n"
            f"each communicates {show_bytes(self.communicated_bytes)} a step{buckets}"
        )


@dataclass(frozen=True)
class Program:
    optimised: Optimised
    schedule: Schedule
    costs: Costs
    budget: Budget
    stages: tuple[Stage, ...]
    xla_seconds: float
    distribution: Distribution | None = None

    @property
    def graph(self) -> Graph:
        """The step before it was partitioned."""
        return self.optimised.graph

    @property
    def unsharded_graph(self) -> Graph:
        """On a mesh, `graph` hides some products from the cost model, in `shard_map`s."""
        return self.optimised.unsharded or self.graph

    @property
    def peak_bytes(self) -> int:
        return self.schedule.peak_bytes

    @property
    def seconds(self) -> float:
        """Of one step, by the cost model, summed over its devices."""
        exposed = self.transfers.exposed_seconds() if self.transfers else 0
        return self.costs.of_graph(self.graph)[0] + exposed * self.costs.target.devices

    @property
    def transfers(self) -> Transfers | None:
        return self.schedule.transfers if isinstance(self.schedule, OffloadingSchedule) else None
