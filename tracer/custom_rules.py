"""Traces a custom derivative rule at its call, as `jax.grad` does, for one that cannot wait.

A staged call keeps its rule as a Python function, to be traced after the caller's trace has ended.
That is too late if the rule closes over one of the caller's values. It is too late as well under a
`vmap` that batches the tangent but not the value, since the rule then decides the result's shape.
"""

import contextlib
import contextvars
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from anfgrad.ir.errors import CompileError
from anfgrad.ir.evaluator import zeros
from anfgrad.ir.graph import selected
from anfgrad.ir.jax_compat import custom_vjp, intercepting_custom_calls
from anfgrad.ir.source import here

# Names each operand that stands for a value which a rule closed over.
CAPTURED = "anfgrad_captured"

Call = Callable[..., Sequence[Array]]

_lines = contextvars.ContextVar[Container[str | None]]("lines", default=())


@contextlib.contextmanager
def tracing_rules_at(lines: Container[str | None]) -> Iterator[None]:
    """Captures within the block trace the rules of the custom calls on these lines at once."""
    token = _lines.set(lines)
    try:
        yield
    finally:
        _lines.reset(token)


def watching_custom_calls() -> contextlib.AbstractContextManager[None]:
    """For the body of a capture."""
    lines = _lines.get()
    if not lines:
        return contextlib.nullcontext()
    return intercepting_custom_calls(lambda: here() in lines, _with_closed_rule)


def _with_closed_rule(call: Call, args: Sequence[Array]) -> Sequence[Array]:
    """The same call as a new `custom_vjp`, whose operands include all that its rule closed over."""
    forward, shapes = jax.make_jaxpr(lambda *args: jax.vjp(call, *args), return_shape=True)(*args)
    count, line = len(shapes[0]), here()
    structure: PyTreeDef = jax.tree.structure(shapes[1])
    cotangent_types = [type.to_ct_aval() for type in forward.out_avals[:count]]
    backward = jax.make_jaxpr(lambda kept, cotangents: structure.unflatten(kept)(cotangents))(
        forward.out_avals[count:], cotangent_types
    )

    def run_forward(*operands: Any) -> tuple[list[Array], Any]:
        read = selected(operands[0], _reach_outputs(forward, count))
        if any(const.perturbed for const in read):
            raise CompileError(
                "a function with a custom derivative closes over a value that is differentiated.",
                "Pass that value to it as an argument, and give its derivative in the rule.",
                line,
            )
        consts, later_consts, args = custom_vjp_primal_tree_values(operands)
        results = _evaluate(forward, consts, args)
        return results[:count], (later_consts, results[count:])

    def run_backward(residuals: Any, cotangents: list[Any]) -> tuple[None, None, list[Array]]:
        consts, kept = residuals
        given = zip(cotangents, cotangent_types, strict=True)
        filled = [zeros(type) if isinstance(x, SymbolicZero) else x for x, type in given]
        return None, None, _evaluate(backward, consts, [*kept, *filled])

    closed = custom_vjp(lambda consts, _, args: _evaluate(forward, consts, args)[:count])
    closed.defvjp(run_forward, run_backward, symbolic_zeros=True)
    captured = checkpoint_name((list(forward.consts), list(backward.consts)), CAPTURED)
    return closed(*captured, list(args))


def _reach_outputs(program: ClosedJaxpr, count: int) -> list[bool]:
    """For each constant, whether any of the first `count` outputs depends on it."""
    needed = set(map(id, program.jaxpr.outvars[:count]))
    for equation in reversed(program.jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return [id(var) in needed for var in program.jaxpr.constvars]


def _evaluate(program: ClosedJaxpr, consts: Sequence[Any], args: Sequence[Array]) -> list[Array]:
    return list(jax.core.eval_jaxpr(program.jaxpr, consts, *args))
