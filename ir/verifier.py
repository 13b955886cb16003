"""Checks that a graph is well formed: one definition each, in order, with types that agree."""

import graphlib
import weakref
from collections.abc import Sequence

import jax

from anfgrad.ir import jax_compat, ops
from anfgrad.ir.attention import Attention
from anfgrad.ir.errors import InvalidGraphError
from anfgrad.ir.graph import Atom, Const, Graph, Node, types_of
from anfgrad.ir.printer import variable_names
from anfgrad.ir.settings import keeping_width
from anfgrad.ir.source import where
from anfgrad.ir.types import TOKEN, Type, interchangeable, is_array, is_distributed, show, stacked

Signature = tuple[Sequence[Type], Sequence[Type]]


# By identity: graphs are immutable, but equal ones may differ in the very types that we check.
_passed: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()


def verify(graph: Graph, *, types: bool = True) -> None:
    for inner in (inner for inner in graph.walk() if id(inner) not in _passed):
        _check_order(inner)
        if types:
            for node in inner.nodes:
                _check_types(inner, node)
            _passed[id(inner)] = inner


def _describe(graph: Graph, node: Node) -> str:
    names = variable_names(graph)
    line = where(node.source)
    outputs = ", ".join(names[output] for output in node.outputs)
    return f"{outputs} = {node.op.name}" + (f" ({line})" if line else "")


def _check_order(graph: Graph) -> None:
    defined: set[Atom] = set()

    def define(atoms: Sequence[Atom]) -> None:
        count = len(defined)
        defined.update(atoms)
        if len(defined) != count + len(atoms):
            raise InvalidGraphError(f"In {graph.name}, a variable is defined twice.")

    def known(atoms: Sequence[Atom]) -> bool:
        return all(atom in defined or type(atom) is Const for atom in atoms)

    define(graph.params)
    for node in graph.nodes:
        if not known(node.inputs):
            _refuse_cycle(graph)
            raise InvalidGraphError(
                f"In {graph.name}, {_describe(graph, node)} reads a value before its definition."
            )
        define(node.outputs)
    if not known(graph.outputs):
        raise InvalidGraphError(f"{graph.name} returns a value that it does not define.")


def _refuse_cycle(graph: Graph) -> None:
    producer: dict[Atom, int] = {v: i for i, node in enumerate(graph.nodes) for v in node.outputs}
    needs = {
        i: [producer[atom] for atom in node.inputs if atom in producer]
        for i, node in enumerate(graph.nodes)
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(_describe(graph, graph.nodes[i]) for i in error.args[1])
        raise InvalidGraphError(f"{graph.name} has a cycle: {cycle}.") from None


def _check_types(graph: Graph, node: Node) -> None:
    try:
        signatures = _signatures(node)
    except (TypeError, ValueError) as error:
        raise InvalidGraphError(f"In {graph.name}, {_describe(graph, node)}: {error}") from error
    for signature in signatures:
        for verb, atoms, expected in zip(
            ("takes", "gives"), (node.inputs, node.outputs), signature, strict=True
        ):
            actual = types_of(atoms)
            if len(actual) != len(expected) or not all(map(interchangeable, actual, expected)):
                raise InvalidGraphError(
                    f"In {graph.name}, {_describe(graph, node)} {verb} "
                    f"({', '.join(map(show, expected))}), not ({', '.join(map(show, actual))})."
                )


def _signatures(node: Node) -> list[Signature]:
    """Each pair of input and output types that the node's op demands."""
    inputs, outputs = types_of(node.inputs), types_of(node.outputs)
    match op := node.op:
        case ops.Prim():
            return [(inputs, _infer(op, inputs))] if _can_infer(op, inputs) else []
        case ops.Call() | ops.Custom():
            return [(op.graph.param_types, op.graph.output_types)]
        case ops.Cond():
            index = jax.core.ShapedArray((), inputs[0].dtype)
            return [((index, *b.param_types), b.output_types) for b in op.branches]
        case ops.Scan():
            consts, carried, xs = op.split_inputs(op.graph.param_types)
            stepped, ys = op.split_outputs(op.graph.output_types)
            xs, ys = ([stacked(type, op.length) for type in types] for types in (xs, ys))
            return [([*consts, *c, *xs], [*c, *ys]) for c in (carried, stepped)]
        case ops.While():
            return [
                (op.body.param_types, op.body.output_types),
                (op.test.param_types, op.test.param_types[op.consts :]),
            ]
        case ops.J():
            params, results = op.graph.param_types, op.graph.output_types
            cotangents = [results[i].to_ct_aval() for i in op.seeded if op.gives_gradients]
            gradients = [params[i].to_ct_aval() for i in op.wrt if op.gives_gradients]
            return [([*params, *cotangents], [*(results if op.gives_outputs else ()), *gradients])]
        case Attention():
            return [(op.input_types, op.output_types)]
        case ops.Fence():
            return [(outputs, inputs)]
        case ops.Zeros():
            return [((), [op.type])]
        case ops.UpdateState():
            return [([TOKEN] * len(inputs), [TOKEN])]
        case ops.Assign() | ops.Print():
            return [([*inputs[:-1], TOKEN], [TOKEN])]
        case ops.Load():
            return [([TOKEN], outputs[:1])]
    return []


def _can_infer(op: ops.Prim, inputs: Sequence[Type]) -> bool:
    """JAX can type an equation alone unless it leans on an enclosing axis or ref."""
    if op.name == jax_compat.SHARD_MAP:  # It has no typing rule outside a trace.
        return False
    return len(op.features) == 1 and all(is_array(t) and not is_distributed(t) for t in inputs)


def _infer(op: ops.Prim, inputs: Sequence[Type]) -> Sequence[Type]:
    with op.context.manager, keeping_width(op, *inputs):
        return jax_compat.result_types(op.primitive, op.params, inputs)
