"""Lowers prints and other host callbacks where JAX's own way fails."""

from typing import Any

import jax
from jax.experimental import io_callback
from jax.extend.core import ClosedJaxpr, Jaxpr

from anfgrad.backend_xla.xla_compat import OPAQUE_CALL
from anfgrad.ir import effects, jax_compat, ops
from anfgrad.ir.carrier import without_tokens
from anfgrad.ir.errors import CompileError
from anfgrad.ir.evaluator import Evaluator, bind
from anfgrad.ir.graph import Node
from anfgrad.ir.source import where
from anfgrad.ir.types import TOKEN

_CALLBACKS = frozenset({ops.Print, *jax_compat.CALLBACKS})


class OnManyDevices(Evaluator):
    def print(self, node: Node, args: list[Any]) -> list[Any]:
        """JAX refuses an ordered debug callback here. This one runs once, on the first device."""
        assert isinstance(node.op, ops.Print)
        io_callback(node.op.write, None, *without_tokens(args), ordered=True)
        return []


class WithNoHost(Evaluator):
    """JAX cannot lower a callback for an absent device, so an opaque call takes its place.

    That has the callback's operands and results, and so the same buffers and fusions around it.
    On a mesh, and within a primitive's own program, a callback with no result is left out.
    """

    def __init__(self, is_sharded: bool) -> None:
        self._is_sharded = is_sharded

    def apply(self, node: Node, args: list[Any]) -> list[Any]:
        op = node.op
        if op.head in _CALLBACKS:
            types = [v.type for v in node.outputs if v.type is not TOKEN]
            results = [jax.ShapeDtypeStruct(type.shape, type.dtype) for type in types]
            stays = bool(op.effects) and not self._is_sharded
            call = jax.ffi.ffi_call(OPAQUE_CALL, results, has_side_effect=stays)
            return list(call(*without_tokens(args)))
        if isinstance(op, ops.Prim) and (programs := _programs(op.params)):
            quiet = {name: _without_callbacks(jaxpr, node) for name, jaxpr in programs.items()}
            return bind(ops.Prim(op.primitive, {**op.params, **quiet}, op.context), args)
        return super().apply(node, args)


def _programs(params: jax_compat.Params) -> dict[str, Any]:
    def holds_program(value: object) -> bool:
        first = value[0] if type(value) is tuple and value else value
        return isinstance(first, Jaxpr | ClosedJaxpr)

    return {name: value for name, value in params.items() if holds_program(value)}


def _without_callbacks(program: Any, node: Node) -> Any:
    if isinstance(program, tuple):
        return tuple(_without_callbacks(branch, node) for branch in program)
    if not isinstance(program, Jaxpr):
        return program.replace(jaxpr=_without_callbacks(program.jaxpr, node))
    equations = []
    for equation in program.eqns:
        if equation.primitive.name not in _CALLBACKS:
            inner = {k: _without_callbacks(v, node) for k, v in _programs(equation.params).items()}
            left = equation.effects - effects.portable()
            equations.append(equation.replace(params=equation.params | inner, effects=left))
        elif equation.outvars:
            raise CompileError(
                f"a callback with results within `{node.op.name}` cannot be compiled for a device "
                "that is not here.",
                "Move it out, or explain the step on a machine that has the device.",
                where(node.source),
            )
    return program.replace(eqns=equations, effects=program.effects - effects.portable())
