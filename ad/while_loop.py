"""The K graph of a `while`, in fixed memory however many trips it takes.

Going forward, the trip count is unknown, so carries are stored at a stride that doubles whenever
half of the slots are full. Going back it is known, and each stretch is reversed with the binomial
schedule of Griewank's "revolve" in the free slots. The work grows with the log of the trip count.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from anfgrad.ad.cut import silenced
from anfgrad.ad.kgraph import Flags, Flows, KGraph, assemble, cotangent_types, filled, unmasked
from anfgrad.ad.scan import body_joint
from anfgrad.ad.subgraphs import Subgraphs
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder
from anfgrad.ir.carrier import with_tokens, without_tokens
from anfgrad.ir.evaluator import Stager, zeros
from anfgrad.ir.graph import Graph, Node, selected, types_of
from anfgrad.ir.importer import trace
from anfgrad.ir.lanes import for_backward_pass
from anfgrad.ir.settings import for_our_code
from anfgrad.ir.types import TOKEN, nbytes

CHECKPOINTS = 64
FEWEST_CHECKPOINTS = 8
_DEFAULT_BYTES = 256 * 2**20
_MOST_SWEEPS = 64


class _Tape(NamedTuple):
    trips: Any
    stride: Any  # Checkpoint i was taken before trip `i * stride`.
    stored: Any
    slots: Array  # Checkpoint i is row `slots[i]` of the buffers, so thinning them moves no data.
    buffers: list[Array]


def checkpoints_within(op: ops.While, limit: float) -> int:
    """The most checkpoints that fit in `limit` bytes, as a multiple of four."""
    each = max(1, sum(map(nbytes, op.body.output_types)))
    return max(FEWEST_CHECKPOINTS, min(CHECKPOINTS, int(limit // each)) // 4 * 4)


def while_k(d: Subgraphs, node: Node, op: ops.While, active: Flags, seeds: Flows) -> KGraph:
    body = for_backward_pass(silenced(op.body))
    joint = body_joint(d, op, body, active, seeds, ops.Cell())
    flows = (*joint.reached[: op.consts], *joint.seeds)
    reached = unmasked(flow and is_active for flow, is_active in zip(flows, active, strict=True))
    input_types, carry_types = types_of(node.inputs), types_of(node.outputs)
    capacity = op.checkpoints or checkpoints_within(op, _DEFAULT_BYTES)

    builder = Builder(share=False)
    for inner in (*joint.forward, *joint.backward):
        builder.copy(inner)
    gradients = filled(builder, joint.gradients, joint.reached, flows, input_types, node.source)
    one_trip_back = builder.finish((*joint.params, *joint.cotangents), gradients, "trip_backward")

    def forward(*inputs: Any) -> list[Any]:
        consts = inputs[: op.consts]
        last, tape = _record(
            lambda carry: _run(op.test, consts, carry)[0],
            lambda carry: _run(op.body, consts, carry),
            list(inputs[op.consts :]),
            capacity,
        )
        return [*last, *consts, *tape[:-1], *tape.buffers]

    def backward(*args: Any) -> list[Any]:
        consts, rest, given = args[: op.consts], args[op.consts : -sum(seeds)], args[-sum(seeds) :]
        start = [zeros(type) for type in cotangent_types(input_types, flows)]
        sums = sum(flows[: op.consts])
        for position, value in zip(
            np.flatnonzero(selected(seeds, joint.seeds)), given, strict=True
        ):
            start[sums + position] = value

        def step(carry: list[Any]) -> list[Any]:
            return without_tokens(_run(body, consts, with_tokens(carry, carry_types)))

        def step_back(carry: list[Any], old: list[Any]) -> list[Any]:
            new = _run(one_trip_back, consts, [*with_tokens(carry, carry_types), *old[sums:]])
            return [*map(lax.add, old[:sums], new), *new[sums:]]

        trips, stride, stored, slots, *buffers = rest
        tape = _Tape(trips, stride, stored, slots, buffers)
        return selected(_unwind(step, step_back, tape, start), selected(reached, flows))

    with for_our_code():
        first = trace(forward, input_types, "while_forward")
    residual_types = first.output_types[len(seeds) :]
    assert TOKEN not in residual_types
    types = [*residual_types, *cotangent_types(carry_types, seeds)]
    with for_our_code():
        return assemble(first, trace(backward, types, "while_backward"), seeds, reached)


def _run(graph: Graph, consts: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    return Stager().run(graph, [*consts, *rest])


def _at(array: Array | np.ndarray, index: ArrayLike) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _put(array: Array, value: ArrayLike, index: ArrayLike) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def _store(buffers: list[Array], carry: list[Any], slot: Array) -> list[Array]:
    return [_put(b, x, slot) for b, x in zip(buffers, without_tokens(carry), strict=True)]


def _record(
    test: Callable[[list[Any]], Any],
    step: Callable[[list[Any]], list[Any]],
    init: list[Any],
    capacity: int,
) -> tuple[list[Any], _Tape]:
    half = capacity // 2

    def stretch(state: tuple[Any, list[Any], _Tape]) -> tuple[Any, list[Any], _Tape]:
        going, carry, (trips, stride, count, slots, buffers) = state
        full = count == half
        thinned = jnp.concatenate([slots[0:half:2], slots[1:half:2], slots[half:]])
        slots = jnp.where(full, thinned, slots)
        count, stride = jnp.where(full, count // 2, count), jnp.where(full, stride * 2, stride)
        buffers, stop = _store(buffers, carry, _at(slots, count)), trips + stride

        def trip(inner: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
            stepped = step(inner[2])
            return test(stepped), inner[1] + 1, stepped

        start = (going, trips, carry)
        going, trips, carry = lax.while_loop(lambda s: s[0] & (s[1] < stop), trip, start)
        return going, carry, _Tape(trips, stride, count + 1, slots, buffers)

    # One more row than checkpoints: the last holds the carry of the trip being reversed.
    buffers = [lax.broadcast(lax.stop_gradient(x), [capacity + 1]) for x in without_tokens(init)]
    slots = lax.iota(np.int32, capacity + 1)
    tape = _Tape(np.int32(0), np.int32(1), np.int32(0), slots, buffers)
    return lax.while_loop(lambda state: state[0], stretch, (test(init), init, tape))[1:]


def _unwind(
    step: Callable[[list[Any]], list[Any]],
    step_back: Callable[[list[Any], list[Any]], list[Any]],
    tape: _Tape,
    cotangents: list[Any],
) -> list[Any]:
    capacity = tape.slots.shape[0] - 1
    # `reach[s, t]` trips can be reversed with s checkpoints, running none more than t times.
    reach = np.array(
        [
            [min(math.comb(s + t, s), 2**31 - 1) for t in range(_MOST_SWEEPS)]
            for s in range(capacity + 1)
        ],
        np.int32,
    )

    def advance(trips: Array, free: Array) -> Array:
        mine, fewer = _at(reach, free), _at(reach, free - 1)
        sweeps = jnp.sum(mine < trips, dtype=np.int32) - 1
        best = jnp.minimum(_at(mine, sweeps), trips - _at(fewer, sweeps))
        return jnp.where(free == 1, trips - 1, jnp.clip(best, 1, trips - 1))

    def reverse_last(state: tuple[Any, ...]) -> tuple[Any, ...]:
        trips, top, positions, buffers, cotangents = state

        def push(inner: tuple[Any, ...]) -> tuple[Any, ...]:
            position, top, positions, buffers, carry = inner
            steps = advance(trips - position, capacity - top)
            carry = lax.fori_loop(np.int32(0), steps, lambda _, carry: step(carry), carry)
            buffers = _store(buffers, carry, _at(tape.slots, top + 1))
            position += steps
            return position, top + 1, _put(positions, position, top + 1), buffers, carry

        carry = [_at(buffer, _at(tape.slots, top)) for buffer in buffers]
        inner = (_at(positions, top), top, positions, buffers, carry)
        _, top, positions, buffers, carry = lax.while_loop(lambda s: s[0] < trips - 1, push, inner)
        return trips - 1, top - 1, positions, buffers, step_back(carry, cotangents)

    positions = lax.iota(np.int32, capacity + 1) * tape.stride
    state = (tape.trips, tape.stored - 1, positions, tape.buffers, cotangents)
    return lax.while_loop(lambda state: state[0] > 0, reverse_last, state)[-1]  # type: ignore[no-any-return]
