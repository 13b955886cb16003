"""XLA's analyses of one executable, for a whole schedule."""

from collections import Counter
from dataclasses import dataclass

from anfgrad.backend_xla.schedule import Schedule
from anfgrad.ir.graph import Atom
from anfgrad.ir.memory_spaces import is_on_host

_SUMMED = ("flops", "transcendentals", "bytes accessed")


@dataclass(frozen=True)
class MemoryAnalysis:
    """For one device. Arguments, outputs and temporaries, less aliases, add up to the peak."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int
    peak_memory_in_bytes: int
    generated_code_size_in_bytes: int
    host_argument_size_in_bytes: int
    host_output_size_in_bytes: int


def memory_analysis(schedule: Schedule) -> MemoryAnalysis:
    size, places = schedule.bytes_on_one_device, schedule.in_shardings
    hosted = {x for x, place in zip(schedule.params, places, strict=True) if is_on_host(place)}
    given: set[Atom] = {*schedule.params, *schedule.constants}
    results = set(schedule.graph.outputs)
    sent = results & schedule.left_on_host
    arguments, outputs = (sum(size[x] for x in atoms) for atoms in (given - hosted, results - sent))
    reused = {schedule.params[i] for i in schedule.donated} | (given & results)
    aliases = min(sum(size[x] for x in reused - hosted), outputs)
    executables = {launch.executable for launch in schedule.launches(every_trip=False)}
    return MemoryAnalysis(
        arguments,
        outputs,
        aliases,
        max(schedule.peak_bytes - arguments - outputs + aliases, 0),
        schedule.peak_bytes,
        sum(executable.code_bytes for executable in executables),
        sum(size[x] for x in hosted),
        sum(size[x] for x in sent),
    )


def cost_analysis(schedule: Schedule) -> dict[str, float]:
    """Summed over the launches. As under `jax.jit`, a loop within one counts its body once."""
    total = dict.fromkeys(_SUMMED, 0.0)
    for executable, count in Counter(x.executable for x in schedule.launches()).items():
        costs = executable.compiled.cost_analysis() or {}
        for name in _SUMMED:
            total[name] += count * max(costs.get(name, 0), 0)
    return total
