"""The JAX primitive that carries one of our own nodes through a JAX trace.

The importer unpacks it again. `compiler/outer_transforms.py` defines what it means to JAX itself.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from anfgrad.ir.graph import Op
from anfgrad.ir.jax_compat import Effect, cache_anchor
from anfgrad.ir.types import TOKEN, Type

carrier_p = Primitive("anfgrad")
carrier_p.multiple_results = True


@carrier_p.def_effectful_abstract_eval
def _result_types(
    *_: Type, op: Op, outputs: Sequence[Type], **__: Any
) -> tuple[list[Type], frozenset[Effect]]:
    return [type for type in outputs if type is not TOKEN], op.effects


def without_tokens(values: Sequence[Any]) -> list[Any]:
    """Outside the IR a token is None: there, order is the order of calls."""
    return [value for value in values if value is not None]


def with_tokens(values: Sequence[Any], types: Sequence[Type], token: Any = None) -> list[Any]:
    rest = iter(values)
    return [token if type is TOKEN else next(rest) for type in types]


def types_of_values(values: Sequence[Any]) -> tuple[Type, ...]:
    return tuple(TOKEN if value is None else jax.typeof(value) for value in values)


def carry(op: Op, values: Sequence[Any], outputs: Sequence[Type]) -> list[Any]:
    """Apply `op` in the current JAX trace."""
    inputs, outputs = types_of_values(values), tuple(outputs)
    # Without an anchor, JAX would keep `op`'s Parameters and arrays alive after the trace.
    results = carrier_p.bind(
        *without_tokens(values), op=op, inputs=inputs, outputs=outputs, anchor=cache_anchor()
    )
    return with_tokens(results, outputs)
