"""What our nodes mean to JAX: how the carrier lowers, batches and takes a JVP.

Under a JAX transform, a node is expanded in place, as far as the graph that still has its
`stop_gradient`s and custom rules, so that an outer derivative is right.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir

from anfgrad.ad.expand import vmapped
from anfgrad.backend_xla.device import default_device
from anfgrad.backend_xla.targets import target_of
from anfgrad.compiler.pipeline import Config, differentiate, prepare
from anfgrad.ir import ops
from anfgrad.ir.attention import Attention
from anfgrad.ir.carrier import carrier_p, carry, types_of_values, with_tokens, without_tokens
from anfgrad.ir.errors import refuse
from anfgrad.ir.evaluator import Evaluator, with_weak_type
from anfgrad.ir.graph import Graph, Op, selected, single_node
from anfgrad.ir.jax_compat import classic_forms
from anfgrad.ir.settings import cached_by_settings
from anfgrad.ir.types import TOKEN, Type, is_differentiable, stacked

Types = tuple[Type, ...]
CACHED_NODES = 128


def _expanded(op: Op, inputs: Sequence[Type], outputs: Sequence[Type]) -> Graph:
    config = Config.of(target_of(default_device()), final=False)
    return differentiate(prepare(single_node(op, inputs, outputs, None), config), config).graph


def _evaluate(graph: Graph, values: Sequence[Any], outputs: Sequence[Type]) -> list[Any]:
    results, given = Evaluator().run(graph, values), set(map(id, without_tokens(values)))
    # JAX would hand back the operand itself for a result that has simplified to it.
    results = [jnp.copy(x) if id(x) in given else x for x in results]
    return list(map(with_weak_type, results, outputs))


def run_in_place(op: Op, values: Sequence[Any], outputs: Sequence[Type]) -> list[Any]:
    """As `carry`, but JAX sees every equation."""
    return _evaluate(_expanded(op, types_of_values(values), outputs), values, outputs)


@cached_by_settings(CACHED_NODES)
def _as_function(op: Op, inputs: Types, outputs: Types) -> Callable[..., list[Any]]:
    graph = _expanded(op, inputs, outputs)

    def anfgrad(*arrays: Any) -> list[Any]:
        return without_tokens(_evaluate(graph, with_tokens(arrays, inputs), outputs))

    return jax.jit(anfgrad)


def _refuse_state(op: Op, transform: str) -> NoReturn:
    assert isinstance(op, ops.Load | ops.Assign)
    verb = "read" if isinstance(op, ops.Load) else "written"
    refuse(
        f"{op.parameter!r} is {verb} under {transform}.",
        "Use ag.compile and ag.grad there, or use the Parameter outside and pass its value.",
    )


def _inline(*arrays: Any, op: Op, inputs: Types, outputs: Types, anchor: object) -> list[Any]:
    if isinstance(op, ops.Load | ops.Assign):
        _refuse_state(op, "jax.jit or a JAX loop, outside ag.compile")
    return _as_function(op, inputs, outputs)(*arrays)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], anchor: object, **params: Any
) -> tuple[Any, Any]:
    if isinstance(params["op"], ops.Assign):
        _refuse_state(params["op"], "a JAX derivative")
    moving = [type(t) is not ad.Zero and is_differentiable(jax.typeof(t)) for t in tangents]
    if isinstance(params["op"], ops.Print) or not any(moving):
        results = carrier_p.bind(*primals, anchor=anchor, **params)
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    function = _varying(_as_function(**params), primals, moving)
    return jax.jvp(function, selected(primals, moving), selected(tangents, moving))


def _transpose(cotangents: Sequence[Any], *args: Any, anchor: object, **params: Any) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in args]
    function = _varying(_as_function(**params), args, linear)
    transposed = jax.linear_transpose(function, *(x.aval for x in selected(args, linear)))
    found = iter(transposed(list(map(ad.instantiate_zeros, cotangents))))
    return [next(found) if flag else None for flag in linear]


def _varying(fn: Callable[..., Any], args: Sequence[Any], flags: list[bool]) -> Callable[..., Any]:
    def of_flagged(*varied: Any) -> Any:
        rest = iter(varied)
        return fn(*(next(rest) if flag else x for flag, x in zip(flags, args, strict=True)))

    return of_flagged


def _batch(
    axis: Any,
    arrays: Sequence[Any],
    dims: Sequence[Any],
    *,
    op: Op,
    inputs: Types,
    outputs: Types,
    anchor: object,
) -> tuple[Sequence[Any], Sequence[Any]]:
    values, axes = with_tokens(arrays, inputs), tuple(with_tokens(dims, inputs))
    count = len(outputs) - outputs.count(TOKEN)
    if all(dim is None for dim in dims):
        return without_tokens(carry(op, values, outputs)), [None] * count
    if isinstance(op, ops.Assign):
        _refuse_state(op, "jax.vmap, with one value for each element")
    if isinstance(op, ops.Fence):
        return carry(op, values, types_of_values(values)), dims
    if isinstance(op, Attention):
        return _batched_attention(op, arrays, dims, axis.size), [0] * count
    if isinstance(op, ops.Print):

        def one(i: Any, _: None) -> tuple[Any, None]:
            row = [x if a is None else jnp.take(x, i, a) for x, a in zip(values, axes, strict=True)]
            carry(op, row, outputs)
            return i + 1, None

        with classic_forms():
            lax.scan(one, 0, length=axis.size)
        return [], []
    batched, types = _batched(op, inputs, outputs, axes, axis.size, types_of_values(values))
    return without_tokens(carry(batched, values, types)), [0] * count


def _batched_attention(
    op: Attention, arrays: Sequence[Any], dims: Sequence[Any], length: int
) -> list[Any]:
    """An operand that all lanes share stays shared, unless each gets a gradient for it."""
    wrt = op.backward.wrt if op.backward else ()
    op = op.batched(length, (dim is not None or i in wrt for i, dim in enumerate(dims)))
    moved = (x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims))
    inputs = [jnp.broadcast_to(x, type.shape) for x, type in zip(moved, op.input_types)]
    return carry(op, inputs, op.output_types)


@cached_by_settings(CACHED_NODES)
def _batched(
    op: Op, inputs: Types, outputs: Types, axes: tuple[int | None, ...], length: int, types: Types
) -> tuple[Op, Sequence[Type]]:
    if isinstance(op, ops.Call):
        graph = vmapped(op.graph, axes, length, types)
        return dataclasses.replace(op, graph=graph), graph.output_types
    stacked_outputs = [type if type is TOKEN else stacked(type, length) for type in outputs]
    return ops.Batched(single_node(op, inputs, outputs, None), axes, length), stacked_outputs


mlir.register_lowering(carrier_p, mlir.lower_fun(_inline, multiple_results=True), cacheable=False)
ad.primitive_jvps[carrier_p] = _jvp
ad.primitive_transposes[carrier_p] = _transpose
batching.fancy_primitive_batchers[carrier_p] = _batch
