"""`grad`, `value_and_grad` and `vjp`: each traces its function and emits a `J` node."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import float0
from jax.tree_util import PyTreeDef

from anfgrad.ad.kgraph import cotangent_type
from anfgrad.compiler.closed import Closed, close
from anfgrad.compiler.differentiable import differentiable
from anfgrad.compiler.outer_transforms import run_in_place
from anfgrad.ir import effects, ops
from anfgrad.ir.carrier import carry
from anfgrad.ir.errors import CompileError, leaked_tracer, refuse
from anfgrad.ir.evaluator import zeros
from anfgrad.ir.graph import selected
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.ir.source import here
from anfgrad.ir.types import Type, is_differentiable, is_ref, show
from anfgrad.tracer.functions import name_of, require_function
from anfgrad.tracer.leaves import Template, is_array, traced_flags
from anfgrad.tracer.nnx.calls import Originals, invoke, with_owner
from anfgrad.tracer.nnx.selection import selections, substituted
from anfgrad.tracer.parameter import Parameter, parameters_of, transaction

ArgNums = Any  # A position or an `nnx.DiffState`, a sequence of those, or None.


def grad(
    fn: Callable[..., Any] | None = None,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    weights: Any = None,
) -> Callable[..., Any]:
    """The gradient of a scalar function, by JAX's conventions and to any order.

    Static leaves get None, as do integer ones unless `allow_int` asks for JAX's `float0` zeros.
    `weights` is a pytree of Parameters: with `argnums=None` the result is their gradients; with
    both, `(argument gradients, weight gradients)`. Without `fn`, the result is a decorator.
    An NNX module gives an `nnx.State` of its Params, or of what an `nnx.DiffState` selects.
    """
    if fn is None:
        return lambda fn: grad(fn, argnums, has_aux, holomorphic, allow_int, weights=weights)
    with_value = value_and_grad(fn, argnums, has_aux, holomorphic, allow_int, weights=weights)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = with_value(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    fn: Callable[..., Any] | None = None,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    weights: Any = None,
) -> Callable[..., Any]:
    """As `grad`, but gives `(value, gradients)`, or `((value, aux), gradients)`."""
    if fn is None:
        options = argnums, has_aux, holomorphic, allow_int
        return lambda fn: value_and_grad(fn, *options, weights=weights)
    require_function(fn, "a gradient")
    if argnums is None and weights is None:
        refuse("there is nothing to differentiate.", "Give `argnums`, `weights`, or both.")
    is_single = isinstance(argnums, int) or hasattr(argnums, "argnum")
    entries = [] if argnums is None else [argnums] if is_single else list(argnums)
    numbers = [getattr(entry, "argnum", entry) for entry in entries]
    filters = [getattr(entry, "filter", None) for entry in entries]

    def split(result: Any) -> tuple[Any, Any]:
        value, aux = _with_aux(fn, result, has_aux)
        return _scalar(fn, value, holomorphic), aux

    @functools.wraps(fn, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        positions = _positions(numbers, len(args))
        varied = selections([args[i] for i in positions], filters)
        _require_differentiable(varied, positions, allow_int)
        j = _Differentiation(fn, args, kwargs, dict(zip(positions, varied)), weights, split)
        if holomorphic:
            _require_complex(j.varied_types)
        value, aux, gradients, _ = j.run([zeros(j.seed_types[0]) + 1])
        of_arguments, of_weights = j.trees(gradients, allow_int)
        result = of_arguments[0] if is_single else of_arguments
        if weights is not None:
            result = of_weights if argnums is None else (result, of_weights)
        return ((value, aux) if has_aux else value), result

    return evaluate


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(outputs, pullback)`, or `(outputs, pullback, aux)`, as from `jax.vjp`."""

    def split(result: Any) -> tuple[Any, Any]:
        value, aux = _with_aux(fn, result, has_aux)
        return jax.tree.map(_as_tracer, value), aux

    varied = selections(primals, [None] * len(primals))
    _require_differentiable([varied], ["any argument"], allow_int=False)
    j = _Differentiation(fn, primals, {}, dict(enumerate(varied)), None, split)
    value, aux, _, operands = j.run(None)
    structure: PyTreeDef = jax.tree.structure(value)

    def pullback(operands: list[Any], cotangent: Any) -> Any:
        try:
            leaves = selected(structure.flatten_up_to(cotangent), j.is_seeded)
        except ValueError as error:
            cause = f"the cotangent is not structured like the output: {error}"
            raise CompileError(cause, "Pass one array for each output.", here()) from None
        seeds = list(map(_checked_cotangent, leaves, j.seed_types))
        return j.trees(j.emit(operands, seeds, gives_outputs=False)[1])[0]

    result = value, jax.tree_util.Partial(pullback, operands)
    return (*result, aux) if has_aux else result


class _Differentiation:
    """The `J` of a call, by the float leaves of the arguments in `varied`, and by `weights`.

    `split` turns the call's result into `(value, aux)`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        varied: dict[int, Any],
        weights: Any,
        split: Callable[[Any], tuple[Any, Any]],
    ) -> None:
        self.originals = Originals((args, with_owner(fn, kwargs)))

        def of_varied(*values: Any) -> tuple[Any, Any]:
            copies = self.originals.copies()
            args, kwargs = list(copies.tree[0]), copies.tree[1]
            for i, selection in zip(varied, template.fill(values), strict=True):
                args[i] = substituted(args[i], selection)
            value = None

            def aux() -> Any:
                nonlocal value
                value, aux = split(invoke(fn, args, kwargs))
                return aux

            rest = copies.run(aux)
            return value, rest

        leaves, self.structure = jax.tree.flatten(tuple(varied.values()))
        self.holes = _differentiable_flags(leaves, self.structure)
        self._discrete_types = _discrete_types(leaves, self.structure)
        template = Template(leaves, self.structure, self.holes)
        arrays = selected(leaves, self.holes)
        self.weights = weights
        self.parameters = [p for p in parameters_of(weights) if is_differentiable(p.type)]
        self._arrays, types = arrays, [jax.typeof(array) for array in arrays]
        self.closed, self.op, rules = differentiable(
            lambda: close(of_varied, types, name_of(fn), also_reading=self.parameters), self._j_of
        )
        # A `J` stays one primitive only if its rules have no effects and close over no tracer.
        self.is_portable = effects.UNPORTABLE not in self.op.features and all(
            not rule.effects and not any(isinstance(a.value, jax.core.Tracer) for a in rule.arrays)
            for k in rules
            for rule in filter(None, (k.forward, k.backward))
        )

    @property
    def varied_types(self) -> list[Type]:
        return [self.op.graph.params[i].type for i in self.op.wrt]

    def _j_of(self, closed: Closed) -> ops.J:
        graph, captured = closed.lifted
        position = {p: i for i, p in enumerate(closed.touched, start=len(captured))}
        first = len(captured) + len(closed.touched)
        wrt = (
            *sorted(position[p] for p in self.parameters),
            *range(first, first + len(self._arrays)),
        )
        self.parameters.sort(key=position.__getitem__)

        # The traced leaves of `value` come first among the results.
        count = closed.result.structure.children()[0].num_leaves
        outputs = {leaf: i for i, leaf in enumerate(closed.result.holes, start=len(closed.written))}
        self.is_seeded = [
            leaf in outputs and is_differentiable(graph.outputs[outputs[leaf]].type)
            for leaf in range(count)
        ]
        seeded = tuple(outputs[leaf] for leaf in selected(range(count), self.is_seeded))
        self.seed_types = [cotangent_type(graph.outputs[i].type) for i in seeded]
        return ops.J(graph, wrt, seeded)

    def run(self, seeds: list[Any] | None) -> tuple[Any, Any, list[Any], list[Any]]:
        """Make the call and its writes, once. Gives `(value, aux, gradients, operands)`."""
        arrays, self._arrays = self._arrays, []
        with transaction(self.closed.touched) if self.closed.written else contextlib.nullcontext():
            operands = self.closed.operands(arrays)
            outputs, gradients = self.emit(operands, seeds, gives_outputs=True)
            value, rest = self.closed.commit(outputs)
        return value, self.originals.finish(rest), gradients, operands

    def emit(
        self, operands: list[Any], seeds: list[Any] | None, *, gives_outputs: bool
    ) -> tuple[list[Any], list[Any]]:
        """Outputs and gradients. With no `seeds`, there are no gradients."""
        op = dataclasses.replace(
            self.op, gives_outputs=gives_outputs, gives_gradients=seeds is not None
        )
        outputs = op.graph.output_types if op.gives_outputs else ()
        # The gradient by a Python float is weakly typed, as that is.
        gradients = [type.to_ct_aval() for type in self.varied_types if op.gives_gradients]
        inputs = [*operands, *(seeds or ())]
        if not is_tracing() and any(isinstance(x, jax.core.Tracer) for x in inputs):
            raise leaked_tracer()
        results = (carry if self.is_portable else run_in_place)(op, inputs, [*outputs, *gradients])
        return results[: len(outputs)], results[len(outputs) :]

    def trees(self, gradients: list[Any], allow_int: bool = False) -> tuple[Any, Any]:
        """The gradients, shaped like the varied arguments and like `weights`."""

        def filler(type: Type | None) -> Any:
            return None if type is None or not allow_int else np.zeros(type.shape, float0)

        of_weight = {p: filler(p.type) for p in parameters_of(self.weights)}
        of_weight.update(zip(self.parameters, gradients, strict=False))
        rest = Template(list(map(filler, self._discrete_types)), self.structure, self.holes)
        of_arguments = rest.fill(gradients[len(self.parameters) :])
        return of_arguments, jax.tree.map(of_weight.get, self.weights)


def _differentiable_flags(leaves: list[Any], structure: PyTreeDef) -> list[bool]:
    flags = traced_flags(leaves, structure)
    return [
        flag and is_differentiable(jax.typeof(x)) for flag, x in zip(flags, leaves, strict=True)
    ]


def _discrete_types(leaves: list[Any], structure: PyTreeDef) -> list[Type | None]:
    """The type of each traced integer, bool or random key, and None for any other leaf."""
    flags = traced_flags(leaves, structure)
    types = (jax.typeof(x) if flag else None for flag, x in zip(flags, leaves, strict=True))
    return [None if t is None or is_differentiable(t) or is_ref(t) else t for t in types]


def _positions(numbers: list[int], count: int) -> list[int]:
    positions = [n % count for n in numbers if -count <= n < count]
    if len(set(positions)) != len(numbers):
        refuse(
            f"argnums={tuple(numbers)} does not fit a call with {count} positional arguments.",
            "List each once, and pass them by position; for Parameters alone, use argnums=None.",
        )
    return positions


def _require_differentiable(
    arguments: Sequence[Any], labels: Sequence[int | str], allow_int: bool
) -> None:
    for argument, label in zip(arguments, labels, strict=True):
        leaves, structure = jax.tree.flatten(argument)
        has_integers = allow_int and any(t is not None for t in _discrete_types(leaves, structure))
        if any(isinstance(leaf, Parameter) for leaf in leaves):
            step = "For Parameters, use `weights=` with `argnums=None`."
        elif has_integers or any(_differentiable_flags(leaves, structure)):
            continue
        else:
            step = "Pass floats (2.0, not 2), or choose another argument with `argnums`."
        kinds = sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in leaves})
        refuse(
            f"cannot differentiate by {label if isinstance(label, str) else f'argument {label}'}: "
            f"it holds {', '.join(kinds) or 'nothing'}, where floating-point arrays are needed.",
            step,
        )


def _require_complex(types: Sequence[Type]) -> None:
    for type in types:
        if not jnp.issubdtype(type.dtype, jnp.complexfloating):
            refuse(
                f"with holomorphic=True, what is differentiated must be complex, not {show(type)}.",
                "Cast it with .astype(complex), or use ag.vjp.",
            )


def _with_aux(fn: Callable[..., Any], result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        refuse(f"with has_aux=True, `{name_of(fn)}` must return a pair.", "Return (value, aux).")
    return result[0], result[1]


def _as_tracer(leaf: Any) -> Any:
    """A constant result must be an output of the graph too, since it takes a cotangent."""
    is_constant = not isinstance(leaf, jax.core.Tracer) and (
        is_array(leaf) or isinstance(leaf, float | complex)
    )
    return jnp.copy(leaf) if is_constant else leaf


def _scalar(fn: Callable[..., Any], value: Any, holomorphic: bool) -> Any:
    value = _as_tracer(value)
    found = jax.typeof(value) if is_array(value) else None
    step = "Reduce it with .sum() or .mean(), return (loss, aux) with has_aux=True, or use ag.vjp."
    if found is not None and not found.shape and is_differentiable(found):
        if jnp.issubdtype(found.dtype, jnp.complexfloating) == bool(holomorphic):
            return value
        step = "Leave it out." if holomorphic else "Give holomorphic=True, or use ag.vjp."
    needs = "holomorphic=True needs a complex" if holomorphic else "a gradient needs a real"
    refuse(
        f"{needs} scalar, but `{name_of(fn)}` returned "
        f"{show(found) if found else f'a {type(value).__name__}'}.",
        step,
    )


def _checked_cotangent(leaf: Any, expected: Type) -> jax.Array:
    array = jnp.asarray(leaf)
    array = array.astype(expected.dtype) if array.weak_type else array
    if (array.shape, array.dtype) != (expected.shape, expected.dtype):
        refuse(
            f"the cotangent is {show(jax.typeof(array))}, but the output is {show(expected)}.",
            "Give each cotangent its output's shape and dtype.",
        )
    return array
