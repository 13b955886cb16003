"""The array code of explicit reductions. A partial sum has one leading row for each shard."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anfgrad.ir import jax_compat, ops
from anfgrad.ir.evaluator import bind
from anfgrad.ir.graph import Graph
from anfgrad.ir.importer import trace
from anfgrad.ir.products import is_of_matrices, matrix_product
from anfgrad.ir.settings import cached_by_settings, for_our_code
from anfgrad.ir.types import Type
from anfgrad.passes.parallel.sharding_plan import Spec, Strategy, partition_spec


def _on_each_device(
    fn: Callable[..., Any], strategy: Strategy, ins: Sequence[Spec], outs: Sequence[Spec]
) -> Callable[..., Any]:
    return jax.shard_map(
        fn,
        mesh=strategy.mesh,
        in_specs=tuple(map(partition_spec, ins)),
        out_specs=list(map(partition_spec, outs)),
        check_vma=False,
    )


@cached_by_settings(1024)
def partial_sum(
    op: ops.Prim, types: tuple[Type, ...], ins: tuple[Spec, ...], out: Spec, strategy: Strategy
) -> Graph:
    """`op`, which sums over the batch, on each device's own part of it."""

    def local(*args: Array) -> list[Array]:
        if is_of_matrices(op, types):  # The CPU's own rewrite cannot see in here.
            return [matrix_product(args[0], args[1], op)[None]]
        if op.name == "scatter-add":  # What it adds to must be counted once.
            args = (jnp.where(lax.axis_index(strategy.batch) == 0, args[0], 0), *args[1:])
        return [jax_compat.bind(op.primitive, op.params, args)[0][None]]

    with for_our_code(op):
        return trace(
            _on_each_device(local, strategy, ins, [(strategy.batch, *out)]), types, "partial"
        )


def as_partial(x: Array, shards: int) -> Array:
    is_first = lax.broadcasted_iota(np.int32, (shards, *x.shape), 0) == 0
    return jnp.where(is_first, x, jnp.zeros((), x.dtype))


@cached_by_settings(1024)
def on_rows(op: ops.Prim, types: tuple[Type, ...]) -> Graph:
    """A linear `op`, on partial sums."""
    with for_our_code(op):
        return trace(jax.vmap(lambda *args: bind(op, args)), types, op.name)


@cached_by_settings(1024)
def bucket(types: tuple[Type, ...], specs: tuple[Spec, ...], strategy: Strategy) -> Graph:
    """Partial sums to totals that are stored as `specs`, in one message for each kind."""
    scattered = [
        next(((i, over) for i, axes in enumerate(spec) if (over := _batch(axes, strategy))), None)
        for spec in specs
    ]
    computed = [
        tuple(tuple(name for name in axes if name not in strategy.batch) for axes in spec)
        for spec in specs
    ]
    # A user's sharding may be one that no scatter gives. Then the whole total is resharded.
    outs = list(computed)
    for i, (spec, found) in enumerate(zip(computed, scattered, strict=True)):
        if found is not None:
            outs[i] = (*spec[: found[0]], spec[found[0]] + found[1], *spec[found[0] + 1 :])

    def local(*partials: Array) -> list[Array]:
        kinds: dict[tuple[np.dtype, tuple[str, ...]], list[int]] = defaultdict(list)
        for i, (partial, found) in enumerate(zip(partials, scattered, strict=True)):
            kinds[partial.dtype, found[1] if found else ()].append(i)
        totals: dict[int, Array] = {}
        for (_, over), members in kinds.items():
            axes = [found[0] if (found := scattered[i]) else None for i in members]
            summed = _sum([partials[i][0] for i in members], axes, over, strategy)
            totals.update(zip(members, summed, strict=True))
        return [totals[i] for i in range(len(partials))]

    ins = [(strategy.batch, *spec) for spec in computed]
    return trace(_on_each_device(local, strategy, ins, outs), types, "bucket")


def _batch(axes: Sequence[str], strategy: Strategy) -> tuple[str, ...]:
    return tuple(name for name in axes if name in strategy.batch)


def _sum(
    parts: Sequence[Array], axes: Sequence[int | None], over: tuple[str, ...], strategy: Strategy
) -> list[Array]:
    """Each device gets its own slice along `axes` from the mesh axes `over`, or else the whole."""
    count = strategy.count(over)

    def sliced(x: Array, axis: int) -> Array:
        shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        return jnp.moveaxis(x.reshape(shape), axis, 0)

    blocks = [
        x[None] if axis is None else sliced(x, axis) for x, axis in zip(parts, axes, strict=True)
    ]
    rows = [block.reshape(count, -1) for block in blocks]
    message = jnp.concatenate(rows, axis=1)
    message = lax.psum_scatter(message, over) if over else message[0]
    if others := tuple(name for name in strategy.batch if name not in over):
        message = lax.psum(message, others)
    totals = lax.split(message, [row.shape[1] for row in rows])
    return [total.reshape(block.shape[1:]) for total, block in zip(totals, blocks, strict=True)]
