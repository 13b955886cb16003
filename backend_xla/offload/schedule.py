"""A schedule that fetches values ahead of its launches, and sends them back behind."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import jax

from anfgrad.backend_xla.offload.transfers import Transfers
from anfgrad.backend_xla.placement import Placement
from anfgrad.backend_xla.schedule import Schedule
from anfgrad.ir.graph import Atom
from anfgrad.ir.memory_spaces import DEVICE, HOST, in_space, is_host_array, moved


class OffloadingSchedule(Schedule):
    """It takes an offloaded argument from either memory, and gives its successor on the host."""

    def __init__(
        self, plain: Schedule, transfers: Transfers, placement: Placement, donated: Container[Atom]
    ) -> None:
        super().__init__(plain.graph, plain.steps, placement.shardings, waits=plain.waits)
        self.transfers, slot = transfers, self._slot
        self._arriving = [i for i, x in enumerate(self.params) if x in transfers.arriving]
        for i, sharding in zip(
            self._arriving, placement.of_each(self.params[i] for i in self._arriving)
        ):
            self.in_shardings[i] = sharding and in_space(sharding, HOST)
        results = set(self.graph.outputs)
        # Those whose buffers on the host are freed, as soon as they have been fetched.
        self._consumed = {
            i for i in self._arriving if self.params[i] in donated and self.params[i] not in results
        }
        self.donated = sorted(self._consumed.union(self.donated))
        self._lasting = results.union(self.params).difference(
            self.params[i] for i in self._consumed
        )
        self._leaving = [slot[x] for x in transfers.leaving & results]
        self._moves = [
            (
                *([slot[x] for x in values] for values in moves[:3]),
                [slot[x] for x in moves.forgotten if x not in results],
            )
            for moves in transfers.moves
        ]
        self._check_first(range(len(self.params)))

    @functools.cached_property
    def host_bytes(self) -> int:
        return super().host_bytes + self.transfers.host_bytes(self._lasting)

    @property
    def host_waits(self) -> int:
        sent = {x for moves in self.transfers.moves for x in moves.sent}
        waits = sum(not sent.isdisjoint(moves.released) for moves in self.transfers.moves)
        return super().host_waits + waits

    @property
    def left_on_host(self) -> set[Atom]:
        return self.transfers.leaving

    def away(self, step: int) -> set[Atom]:
        return self.transfers.away(step)

    def _live_bytes(self) -> list[tuple[int, int]]:
        pairs = zip(super()._live_bytes(), self.transfers.device_bytes, strict=True)
        return [(before - during + left, left) for (before, during), left in pairs]

    def __call__(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        slots = self._slots(arrays)
        host = self._on_host(slots)
        self._run(slots, lambda position: self._move(position, slots, host))
        self._move(len(self._program), slots, host)
        for i in self._leaving:
            slots[i] = host[i]
        return self._results(slots)

    def _on_host(self, slots: list[Any]) -> dict[int, jax.Array]:
        """Only a first call has any of these on the device."""
        host = {
            i: slots[i] if is_host_array(slots[i]) else moved(slots[i], HOST)
            for i in self._arriving
        }
        for i, array in host.items():
            if i in self._consumed and array is not slots[i]:
                array.block_until_ready()
                slots[i].delete()
            slots[i] = None
        return host

    def _move(self, position: int, slots: list[Any], host: dict[int, jax.Array]) -> None:
        sent, released, fetched, forgotten = self._moves[position]
        for i in sent:
            host[i] = moved(slots[i], HOST)
        for i in released:
            if i >= len(self.params):  # Until its copy ends, the allocator cannot reuse its buffer.
                host[i].block_until_ready()
            slots[i] = None
        for i in fetched:
            slots[i] = moved(host[i], DEVICE)
        for i in forgotten:
            if i in self._consumed:
                host[i].delete()
            if i >= len(self.params):
                del host[i]
