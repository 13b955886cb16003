"""Families of primitives that passes treat alike, by name, since JAX versions differ in them."""

from anfgrad.ir import ops
from anfgrad.ir.graph import Node, Op

TRANSCENDENTAL = frozenset(
    [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log1p",
        "logistic",
        "tanh",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "asinh",
        "acosh",
        "atanh",
        "pow",
        "cbrt",
        "erf",
        "erfc",
        "erf_inv",
        "lgamma",
        "digamma",
        "polygamma",
        "igamma",
        "igammac",
        "zeta",
        "bessel_i0e",
        "bessel_i1e",
        "regularized_incomplete_beta",
    ]
)

TRANSCENDENTAL_FLOPS = 16

ELEMENTWISE = TRANSCENDENTAL | frozenset(
    [
        "add",
        "add_any",
        "sub",
        "mul",
        "div",
        "neg",
        "rem",
        "integer_pow",
        "square",
        "one_minus_square",
        "sqrt",
        "rsqrt",
        "abs",
        "sign",
        "floor",
        "ceil",
        "round",
        "max",
        "min",
        "clamp",
        "select_n",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "and",
        "or",
        "xor",
        "not",
        "is_finite",
        "nextafter",
        "shift_left",
        "shift_right_logical",
        "shift_right_arithmetic",
        "convert_element_type",
        "reduce_precision",
        "real",
        "imag",
        "complex",
        "conj",
        "copy",
        "stop_gradient",
        "name",
    ]
)

# These read their operand through another index, and compute nothing.
VIEWS = frozenset(
    [
        "broadcast_in_dim",
        "reshape",
        "squeeze",
        "transpose",
        "slice",
        "rev",
        "split",
        "unstack",
        "tile",
    ]
)

REDUCTIONS = frozenset(
    [
        "reduce_sum",
        "reduce_max",
        "reduce_min",
        "reduce_prod",
        "reduce_and",
        "reduce_or",
        "argmax",
        "argmin",
    ]
)

# Their derivatives find the extreme element by `x == result`, so every bit of `x` must match.
EXTREMES = frozenset({"reduce_max", "reduce_min"})

# So do these under JAX's own rules.
SELECTIONS = EXTREMES | {"max", "min", "scatter-max", "scatter-min", "cummax", "cummin"}

# The result takes the buffer of the first operand, if nothing else needs that.
IN_PLACE = frozenset({"dynamic_update_slice", "scatter", "scatter-add"})

BARRIERS = frozenset({ops.Fence, "optimization_barrier"})


def is_barrier(op: Op) -> bool:
    return op.head in BARRIERS


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result depends only on the operands' elements at its index."""
    op = node.op
    if isinstance(op, ops.Custom) and len(node.outputs) == 1:
        return all(
            is_elementwise(inner)
            or (inner.op.name == "broadcast_in_dim" and not inner.inputs[0].type.shape)
            for inner in op.graph.nodes
        )
    return op.name in ELEMENTWISE
