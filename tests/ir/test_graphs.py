"""The builder, the equality of graphs, the printer and the verifier."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from anfgrad.backend_xla.device import default_device
from anfgrad.backend_xla.targets import target_of
from anfgrad.ir import ops
from anfgrad.ir.builder import Builder, rewrite, specialise
from anfgrad.ir.errors import InvalidGraphError
from anfgrad.ir.evaluator import Interpreter
from anfgrad.ir.graph import Const, Graph, Node, fresh, single_node
from anfgrad.ir.printer import format_graph
from anfgrad.ir.verifier import verify
from tests.support.graphs import graph_of, only, op_names, optimised

SCALAR, VECTOR = (jax.core.ShapedArray(shape, np.float32) for shape in [(), (2,)])
ONE, X = np.float32(1), np.ones(2, np.float32)
SIN, COS = (graph_of(fn, ONE).nodes[0].op for fn in (lax.sin, lax.cos))
ADD = graph_of(lax.add, ONE, ONE).nodes[0].op


@pytest.mark.parametrize(("share", "names"), [(True, ["sin"]), (False, ["sin", "sin"])])
def test_builder_shares_equal_nodes_and_drops_dead_ones(share, names):
    builder, params = Builder(share=share), fresh([SCALAR])
    first, _, second = (builder.emit(op, params, [SCALAR], None)[0] for op in (SIN, COS, SIN))
    assert op_names(builder.finish(params, [first, second], "f")) == names


def test_rewrite_sees_the_results_of_earlier_ones():
    graph = graph_of(lambda x: lax.cos(lax.sin(lax.sin(x))), ONE)
    (node,) = rewrite(graph, {"sin": [lambda builder, node: node.inputs]}).nodes
    assert (node.op, node.inputs) == (COS, graph.params)
    assert rewrite(graph, {"sin": [lambda builder, node: None]}) is graph


def test_inline_and_specialise():
    difference = graph_of(lax.sub, ONE, ONE)
    builder, params = Builder(), fresh([SCALAR] * 2)
    swapped = builder.finish(params, builder.inline(difference, params[::-1]), "swapped")
    assert Interpreter().run(specialise(swapped, {1: Const.number(5, np.float32)}), [ONE]) == [4]


def test_scalars_are_one_object_only_if_their_bits_and_types_are():
    assert Const.number(np.nan, np.float32) is Const.number(np.nan, np.float32)
    kinds = [(0.0, np.float32), (-0.0, np.float32), (0, np.int32)]
    assert len({Const.number(*kind) for kind in kinds}) == 3


def test_graphs_are_equal_only_if_they_compute_the_same():
    functions = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: x - 1,
        lambda x, y: x - 2,
        lambda x, y: x**2,
        lambda x, y: x**3,
        lambda x, y: (x, y),
        lambda x, y: (y, x),
        lambda x, y: lax.scan(lambda c, row: (c + row, c), 0.0, x),
        lambda x, y: lax.scan(lambda c, row: (c - row, c), 0.0, x),
        lambda x, y: lax.scan(lambda c, row: (c + row, c), 0.0, x, reverse=True),
    ]
    graphs = [graph_of(fn, X, X) for fn in functions]
    assert graphs == [graph_of(fn, X, X) for fn in functions]
    assert len(set(graphs)) == len(graphs)
    assert graphs[0] != graph_of(functions[0], ONE, ONE)


def test_printer_shows_types_settings_lines_and_each_graph_once():
    @ag.cell
    def block(x):
        return lax.integer_pow(x, 3) * X

    graph = graph_of(lambda x, k: block(block(x)) + 2.5, X, 1.0)
    text, line = format_graph(graph), block.__wrapped__.__code__.co_firstlineno + 2
    assert text.count("def block(") == 1
    assert text.count("graph=block") == 2
    assert re.search(rf"\w+: f32\[2\] = integer_pow\(\w+, y=3\)  # test_graphs.py:{line}\n", text)
    assert all(part in text for part in ["f32[]~", "2.5", "<array f32[2]>"])
    assert "#" not in format_graph(graph, lines=False)


def test_verifier_names_the_nodes_of_a_cycle():
    x, a, b, c = fresh([SCALAR] * 4)
    nodes = (Node(ADD, (x, b), (a,)), Node(SIN, (a,), (b,)), Node(COS, (b,), (c,)))
    with pytest.raises(InvalidGraphError, match="cycle") as caught:
        verify(Graph((x,), nodes, (c,)))
    assert set(re.findall(r"= (\w+)", str(caught.value))) == {"add", "sin"}


def faulty_graphs():
    x, a, b, v = fresh([SCALAR, SCALAR, SCALAR, VECTOR])
    sine, wrong = Node(SIN, (x,), (a,)), Graph((x,), (Node(SIN, (x,), (v,)),), (v,))
    identity, widening = Graph((x,), (), (x,)), graph_of(lambda x: x * X, ONE)
    index = jax.core.ShapedArray((), np.int32)
    of = lambda op, inputs: single_node(op, inputs, [SCALAR], None)
    return [
        (Graph((x,), (Node(COS, (a,), (b,)), sine), (b,)), "before its definition"),
        (Graph((x,), (sine, sine), (a,)), "defined twice"),
        (Graph((x,), (), (a,)), "does not define"),
        (wrong, r"sin gives \(f32\[\]\), not \(f32\[2\]\)"),
        (of(ADD, [SCALAR, index]), "add"),
        (of(ops.Call(identity), [VECTOR]), "Call takes"),
        (single_node(ops.Call(wrong), [SCALAR], [VECTOR], None), "sin gives"),
        (of(ops.Cond((identity, widening)), [index, SCALAR]), "Cond gives"),
        (of(ops.Scan(widening, 3, 0, 1), [SCALAR]), "Scan takes"),
        (of(ops.Fence(), [VECTOR]), "Fence takes"),
    ]


@pytest.mark.parametrize(("graph", "message"), faulty_graphs())
def test_verifier_refuses(graph, message):
    with pytest.raises(InvalidGraphError, match=message):
        verify(graph)


@pytest.mark.slow
def test_chain_of_100_000_nodes_meets_no_recursion_limit(monkeypatch):
    monkeypatch.delenv("ANFGRAD_VERIFY")
    length, builder = 100_000, Builder()
    assert sys.getrecursionlimit() < length
    params = last = fresh([SCALAR])
    for _ in range(length):
        last = builder.emit(SIN, last, [SCALAR], None)
    j = ops.J(builder.finish(params, last, "chain"), wrt=(0,), seeded=(0,))
    graph = single_node(j, [SCALAR] * 2, [SCALAR] * 2, None)
    result = optimised(graph, target_of(default_device()))

    def count(graph, op):
        return sum((n.op is op) + sum(count(g, op) for g in n.op.graphs) for n in graph.nodes)

    assert count(result, COS) == length <= count(result, SIN)


def test_walk_gives_each_distinct_graph_once():
    graph = graph_of(lambda x: lax.cond(x > 0, ag.cell(jnp.sin), ag.cell(jnp.sin), x), ONE)
    branch, _ = only(graph, ops.Cond).op.branches
    assert list(graph.walk()) == [graph, branch, branch.nodes[0].op.graph]
