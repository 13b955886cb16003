"""Constant folding and arithmetic identities."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from anfgrad.ir.builder import Builder
from anfgrad.ir.graph import Atom, Const, Node
from anfgrad.ir.importer import apply
from anfgrad.passes.simplify.table import producer, rewrites_primitive, setting, uniform

# NumPy and XLA round these alike.
_EXACT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "clamp": lambda low, x, high: min(max(x, low), high),
}


def _is_ordinary(value: np.generic | None) -> bool:
    """Devices differ from NumPy on denormals, and on casts of what is out of range."""
    if value is None or value.dtype.kind not in "biuf":
        return False
    if value.dtype.kind != "f":
        return True
    magnitude = abs(value.item())
    return bool(magnitude == 0 or float(jnp.finfo(value.dtype).tiny) <= magnitude < np.inf)


def _number(value: np.generic, node: Node) -> Const | None:
    return Const.number(value, node.outputs[0].type.dtype) if _is_ordinary(value) else None


@rewrites_primitive(*_EXACT)
def fold_scalars(builder: Builder, node: Node, *operands: Atom) -> Atom | None:
    if not all(isinstance(x, Const) and _is_ordinary(x.scalar) for x in operands):
        return None
    with np.errstate(all="ignore"):
        value = _EXACT[node.op.name](*(uniform(builder, x) for x in operands))  # type: ignore[operator]
    return _number(value, node) if value.dtype == node.outputs[0].type.dtype else None


@rewrites_primitive("convert_element_type")
def fold_cast(builder: Builder, node: Node, x: Atom) -> Atom | None:
    if not isinstance(x, Const) or not _is_ordinary(x.scalar):
        return None
    dtype = node.outputs[0].type.dtype
    if setting(node, "sharding") is not None or not isinstance(dtype, np.dtype):
        return None
    with np.errstate(all="ignore"):
        value = x.scalar.astype(dtype)
    return _number(value, node) if dtype.kind == "f" or value.item() == x.scalar.item() else None


def _is_real(atom: Atom) -> bool:
    """A complex infinity times one has a NaN part."""
    return not jnp.issubdtype(atom.type.dtype, jnp.complexfloating)


@rewrites_primitive("mul", "div")
def drop_one(builder: Builder, node: Node, x: Atom, y: Atom) -> Atom | None:
    if uniform(builder, y) == 1 and _is_real(x):
        return x
    return y if node.op.name == "mul" and uniform(builder, x) == 1 and _is_real(y) else None


@rewrites_primitive("add", "sub")
def drop_zero(builder: Builder, node: Node, x: Atom, y: Atom) -> Atom | None:
    """`-0.0 + 0.0` is `0.0`, and a division could tell, so a float's zero needs the right sign."""
    is_sum = node.op.name == "add"

    def is_neutral(atom: Atom) -> bool:
        value = uniform(builder, atom)
        if value is None or value != 0 or not _is_real(atom):
            return False
        return value.dtype.kind in "iu" or bool(np.signbit(float(value))) == is_sum

    return x if is_neutral(y) else y if is_sum and is_neutral(x) else None


@rewrites_primitive("add_any")
def drop_zero_cotangent(builder: Builder, node: Node, x: Atom, y: Atom) -> Atom | None:
    def is_zero(atom: Atom) -> bool:
        return producer(builder, atom, "Zeros") is not None or uniform(builder, atom) == 0

    return x if is_zero(y) else y if is_zero(x) else None


@rewrites_primitive("neg", "not")
def cancel_negations(builder: Builder, node: Node, x: Atom) -> Atom | None:
    inner = producer(builder, x, node.op.name)
    return inner.inputs[0] if inner else None


@rewrites_primitive("eq")
def compare_operands_of_extreme(builder: Builder, node: Node, x: Atom, y: Atom) -> Atom | None:
    """`x == max(x, z)` is `x >= z`. JAX's derivative of `cummax` finds the larger operand so.

    The first form loses a gradient if `x` is computed twice, and differs in its last bit.
    """
    extreme = producer(builder, y, "max", "min")
    if not extreme or x not in extreme.inputs or not jnp.issubdtype(x.type.dtype, jnp.floating):
        return None
    other = extreme.inputs[extreme.inputs[0] is x]
    return apply(builder, lax.ge if extreme.op.name == "max" else lax.le, [x, other], node.source)


@rewrites_primitive("integer_pow")
def drop_first_power(builder: Builder, node: Node, x: Atom) -> Atom | None:
    return x if setting(node, "y") == 1 else None


@rewrites_primitive("select_n")
def fold_select(builder: Builder, node: Node, which: Atom, *cases: Atom) -> Atom | None:
    index = uniform(builder, which)
    if index is not None and 0 <= int(index) < len(cases):
        return cases[int(index)]
    return cases[0] if all(case is cases[0] for case in cases) else None
