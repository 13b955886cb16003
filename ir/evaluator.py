"""Graphs back to JAX: under a trace this lowers a graph, and outside one it runs it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from anfgrad.ir import effects, jax_compat, ops
from anfgrad.ir.carrier import carry, without_tokens
from anfgrad.ir.families import VIEWS
from anfgrad.ir.graph import Atom, Const, Graph, Node, last_reads, types_of
from anfgrad.ir.settings import keeping_width
from anfgrad.ir.source import SourceInfo
from anfgrad.ir.types import Type, is_distributed, stacked


def bind(op: ops.Prim, args: Sequence[Any]) -> list[Any]:
    with op.context.manager:
        return jax_compat.bind(op.primitive, op.params, without_tokens(args))


def pointwise(graph: Graph, args: Sequence[Any]) -> list[Any]:
    """A graph of scalars, on arrays that broadcast."""
    values: dict[Atom, Any] = dict(zip(graph.params, args, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Any]:
        return [jnp.asarray(x.scalar) if isinstance(x, Const) else values[x] for x in atoms]

    for op, inputs, outputs, _ in graph.nodes:
        if isinstance(op, ops.Zeros):
            results = [zeros(op.type)]
        elif op.name in VIEWS:
            results = read(inputs)
        else:
            assert isinstance(op, ops.Prim)
            results = bind(op, jnp.broadcast_arrays(*read(inputs)))
        values.update(zip(outputs, results, strict=True))
    return read(graph.outputs)


def zeros(type: Type) -> Any:
    if is_distributed(type) or jax.dtypes.issubdtype(type.dtype, jax.dtypes.extended):
        return jax_compat.zeros_of(type)
    return (
        np.zeros(type.shape, type.dtype)
        if type.dtype == jax.float0
        else lax.full(type.shape, 0, type.dtype)
    )


def with_weak_type(value: Any, type: Type) -> Any:
    """Passes ignore weakness, so a graph's results get theirs back as they leave it."""
    if value is None or jax.typeof(value).weak_type == type.weak_type:
        return value
    with keeping_width(type):
        return jax_compat.with_weakness(value, type.weak_type)


class Evaluator:
    """Inlines calls, and stages branches and loops with `lax`. A token's value is None."""

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        values: dict[Atom, Any] = dict(zip(graph.params, args, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Any]:
            return [atom.value if type(atom) is Const else values[atom] for atom in atoms]

        last_read = last_reads([node.inputs for node in graph.nodes], graph.outputs)
        name_stack = source_info_util.current_name_stack()
        for i, node in enumerate(graph.nodes):
            source = node.source or SourceInfo()
            names = name_stack + source.jax_name_stack
            with (
                source_info_util.user_context(source.traceback, name_stack=names),
                keeping_width(*types_of(node.inputs + node.outputs)),
            ):
                results = self.apply(node, read(node.inputs))
            # A token is a node's last output, where JAX's own function gives nothing for it.
            results += [None] * (len(node.outputs) - len(results))
            values.update(zip(node.outputs, results, strict=True))
            for atom in node.inputs:
                if last_read[atom] == i:
                    values.pop(atom, None)
        return read(graph.outputs)

    def apply(self, node: Node, args: list[Any]) -> list[Any]:
        match op := node.op:
            case ops.Prim():
                return bind(op, args)
            case ops.Custom():
                return bind(op.original, args)
            case ops.Call():
                return self.call(op, args)
            case ops.Cond():
                (index,), operands = op.split_index(args)
                return self.cond(op, index, operands)
            case ops.Scan():
                return self.scan(op, *op.split_inputs(args))
            case ops.While():
                return self.while_loop(op, args[: op.consts], args[op.consts :])
            case ops.Fence():
                return self.fence(node, args)
            case ops.Zeros():
                return [zeros(op.type)]
            case ops.Print():
                return self.print(node, args)
            case ops.UpdateState():
                return []
        return carry(op, args, types_of(node.outputs))

    def call(self, op: ops.Call, args: list[Any]) -> list[Any]:
        if isinstance(op.mark, ops.Recompute) and not op.effects:
            # Only an outer `jax.grad` can meet a mark here, and this is how it reads one.
            return jax.checkpoint(functools.partial(self.run, op.graph))(args)  # type: ignore[no-any-return]
        return self.run(op.graph, args)

    def cond(self, op: ops.Cond, index: Any, args: list[Any]) -> list[Any]:
        branches = [functools.partial(self.run, branch, args) for branch in op.branches]
        if op.platforms is None:
            return lax.switch(index, branches)  # type: ignore[no-any-return]
        by_platform = {
            platform: branch
            for platforms, branch in zip(op.platforms, branches, strict=True)
            for platform in platforms or ["default"]
        }
        return lax.platform_dependent(**by_platform)  # type: ignore[no-any-return]

    def scan(self, op: ops.Scan, consts: list[Any], init: list[Any], xs: list[Any]) -> list[Any]:
        def body(carried: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            return op.split_outputs(self.run(op.graph, [*consts, *carried, *x]))

        with jax_compat.classic_forms():
            last, ys = lax.scan(body, init, xs, op.length, op.reverse, op.unroll)
        return [*last, *ys]

    def while_loop(self, op: ops.While, consts: list[Any], init: list[Any]) -> list[Any]:
        return lax.while_loop(
            lambda carried: self.run(op.test, [*consts, *carried])[0],
            lambda carried: self.run(op.body, [*consts, *carried]),
            init,
        )

    def fence(self, node: Node, args: list[Any]) -> list[Any]:
        return lax.optimization_barrier(args)  # type: ignore[no-any-return]

    def print(self, node: Node, args: list[Any]) -> list[Any]:
        assert isinstance(node.op, ops.Print)
        jax.debug.callback(node.op.write, *without_tokens(args), ordered=True)
        return []


class Stager(Evaluator):
    """Keeps our own nodes whole, for array code that is traced and imported again."""

    def call(self, op: ops.Call, args: list[Any]) -> list[Any]:
        if effects.UNPORTABLE in op.features:
            return super().call(op, args)
        return carry(op, args, op.graph.output_types)

    def fence(self, node: Node, args: list[Any]) -> list[Any]:
        return carry(node.op, args, types_of(node.outputs))

    print = fence


class Interpreter(Evaluator):
    """Runs one primitive at a time, with Python's own branches and loops."""

    def call(self, op: ops.Call, args: list[Any]) -> list[Any]:
        return self.run(op.graph, args)

    def cond(self, op: ops.Cond, index: Any, args: list[Any]) -> list[Any]:
        return self.run(op.branches[int(index)], args)

    def scan(self, op: ops.Scan, consts: list[Any], init: list[Any], xs: list[Any]) -> list[Any]:
        if not op.length:
            return [*init, *(zeros(stacked(y.type, 0)) for y in op.graph.outputs[op.carries :])]
        rows: list[list[Any]] = [[]] * op.length
        for i in range(op.length)[:: -1 if op.reverse else 1]:
            results = self.run(op.graph, [*consts, *init, *(self.row(x, i) for x in xs)])
            init, rows[i] = op.split_outputs(results)
        return [*init, *map(self.stack, zip(*rows, strict=True))]

    def row(self, x: Any, i: int) -> Any:
        return x[i]

    def stack(self, rows: Sequence[Any]) -> Any:
        return jnp.stack(rows)

    def while_loop(self, op: ops.While, consts: list[Any], init: list[Any]) -> list[Any]:
        while self.run(op.test, [*consts, *init])[0]:
            init = self.run(op.body, [*consts, *init])
        return init
