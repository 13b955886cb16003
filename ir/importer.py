"""Jaxprs to graphs. Calls, branches and loops become our nodes, and the rest stay primitives."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax import ad_checkpoint, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.extend.core import Var as JaxVar
from jax.extend.source_info_util import NameStack

from anfgrad.ir import effects, jax_compat, ops
from anfgrad.ir.builder import Builder, rewrite
from anfgrad.ir.carrier import carrier_p, with_tokens, without_tokens
from anfgrad.ir.graph import START, Atom, Const, Graph, Node, Op, Var, fresh, selected, types_of
from anfgrad.ir.lanes import plain_loop
from anfgrad.ir.limits import check_limits
from anfgrad.ir.memory_spaces import DEVICE, HOST
from anfgrad.ir.settings import cached_by_settings, for_our_code, keeping_width
from anfgrad.ir.source import Source, SourceInfo, is_users_file
from anfgrad.ir.types import TOKEN, Type, is_ref

Policy = Callable[..., Any] | None


def trace(
    fn: Callable[..., Sequence[Any]],
    types: Sequence[Type],
    name: str = "graph",
    *,
    within_limits: bool = False,
) -> Graph:
    """The graph of `fn`, which maps values to a list of values, with None for the token."""
    is_token: list[bool] = []

    # A new function each time: `make_jaxpr` caches on identity, and closures may have changed.
    def on_arrays(*arrays: Any) -> list[Any]:
        results = fn(*with_tokens(arrays, types))
        is_token[:] = [result is None for result in results]
        return without_tokens(results)

    on_arrays.__name__ = on_arrays.__qualname__ = name
    with keeping_width(*types), jax_compat.classic_forms():
        jaxpr = jax.make_jaxpr(on_arrays)(*(type for type in types if type is not TOKEN))
    if within_limits:
        check_limits(jaxpr)
    params = fresh(types)
    importer = _Importer(next((param for param in params if param.type is TOKEN), START))
    results = iter(importer.run(jaxpr, [param for param in params if param.type is not TOKEN]))
    token = importer.join()
    outputs = [token if hole else next(results) for hole in is_token]
    return importer.builder.finish(params, outputs, name)


def apply(
    builder: Builder, fn: Callable[..., Any], args: Sequence[Atom], source: Source, *static: Any
) -> Atom:
    """Emit `fn(*args, *static)`: array code with one result, traced once for each signature."""
    return builder.inline(_snippet(fn, types_of(args), static), args, source)[0]


@cached_by_settings(4096)
def _snippet(fn: Callable[..., Any], types: Sequence[Type], static: Sequence[Any]) -> Graph:
    with for_our_code(*static):
        return trace(lambda *args: [fn(*args, *static)], types)


def inline_custom(builder: Builder, node: Node) -> Sequence[Atom]:
    """The function's nodes take the call's phase, and its line if they have none of the user's."""
    op, call = node.op, node.source
    assert isinstance(op, ops.Custom)
    if call is None or not _is_users(jax_compat.custom_body(op.original.params)):
        return builder.inline(op.graph, node.inputs, call)
    nodes = tuple(
        inner._replace(source=call._replace(traceback=(inner.source or call).traceback))
        for inner in op.graph.nodes
    )
    return builder.inline(dataclasses.replace(op.graph, nodes=nodes), node.inputs)


def without_custom_rules(graph: Graph) -> Graph:
    """The same values, for a graph that nothing will differentiate."""
    if ops.J in graph.features:  # It still needs its rules. The last pass drops those.
        return graph
    return rewrite(graph, {ops.Custom: [inline_custom]}, share=False)


class _Importer:
    """Builds one graph, and threads the state token through its effects.

    It shares nothing: a repeated layer is easiest to find while each copy is still whole.
    """

    def __init__(self, token: Atom, policy: Policy = None, caller: Source = None) -> None:
        self.builder = Builder(share=False)
        self.token = token
        self.policy = policy  # That of the nearest `jax.checkpoint`.
        self.caller = caller  # Within a library's function, the source of the user's call of it.
        self.scope = NameStack()  # That of the calls which are being inlined.
        # The Parameter writes that `token` does not cover yet.
        self.writes: dict[ops.State, Atom] = {}

    def run(self, program: Jaxpr | ClosedJaxpr, args: Sequence[Atom]) -> list[Atom]:
        jaxpr, consts = jax_compat.opened(program)
        values: dict[JaxVar, Atom] = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            values[var] = Const.of(value, _type(var))

        def read(atoms: Sequence[JaxVar | Literal]) -> list[Atom]:
            return [
                Const.of(a.val, _type(a)) if isinstance(a, Literal) else values[a] for a in atoms
            ]

        eqns = list(map(jax_compat.in_classic_form, jaxpr.eqns))
        for eqn, following in itertools.zip_longest(eqns, eqns[1:]):
            name = jax_compat.name_of(eqn.primitive, eqn.params)
            handler = _HANDLERS.get(name, _Importer.primitive)
            if jax_compat.opens_a_recomputation(eqn, following):
                handler = _Importer.barrier
            values.update(zip(eqn.outvars, handler(self, eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def join(self) -> Atom:
        """The token after every effect so far. Writes to different Parameters have no order."""
        if self.writes:
            tokens = [self.token, *self.writes.values()]
            (self.token,) = self.builder.emit(ops.UpdateState(), tokens, [TOKEN], None)
            self.writes = {}
        return self.token

    def source(self, eqn: JaxprEqn) -> Source:
        info = eqn.source_info
        return self.caller or SourceInfo.of(info.traceback, self.scope + info.name_stack)

    def inline(
        self, program: Jaxpr | ClosedJaxpr, eqn: JaxprEqn, args: Sequence[Atom]
    ) -> list[Atom]:
        """JAX starts a new stack of names in each function that it traces."""
        outer, self.scope = self.scope, self.scope + eqn.source_info.name_stack
        outputs = self.run(program, args)
        self.scope = outer
        return outputs

    def emit(
        self, op: Op, eqn: JaxprEqn, inputs: Sequence[Atom], token_at: tuple[int, int] | None = None
    ) -> Sequence[Atom]:
        """Emit `op` for `eqn`. If it has effects, the token goes last, or at those positions."""
        types = list(map(_type, eqn.outvars))
        if not (eqn.effects or op.effects) or not _has_effects(eqn):
            return self.builder.emit(op, inputs, types, self.source(eqn))
        into, out = token_at or (len(inputs), len(types))
        inputs = [*inputs[:into], self.join(), *inputs[into:]]
        types.insert(out, TOKEN)
        results = list(self.builder.emit(op, inputs, types, self.source(eqn)))
        self.token = results.pop(out)
        return results

    def subgraph(
        self,
        jaxpr: Jaxpr | ClosedJaxpr,
        eqn: JaxprEqn,
        name: str,
        token_at: tuple[int, int] | None = None,
        policy: Policy = None,
    ) -> Graph:
        params = list(fresh(map(_type, jax_compat.opened(jaxpr)[0].invars)))
        token: Atom = Var(TOKEN) if _has_effects(eqn) else START
        inner = _Importer(token, policy or self.policy, self.caller)
        outputs = inner.run(jaxpr, params)
        if isinstance(token, Var):
            into, out = token_at or (len(params), len(outputs))
            params.insert(into, token)
            outputs.insert(out, inner.join())
        return inner.builder.finish(params, outputs, name)

    def primitive(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        op: Op = ops.Prim.of(eqn.primitive, eqn.params, eqn.ctx, eqn.effects)
        answer = self.policy and not op.effects and _policy_answer(self.policy, eqn)
        if isinstance(answer, ad_checkpoint.Offloadable):
            return [self.offloaded(y, self.source(eqn)) for y in self.emit(op, eqn, inputs)]
        if answer not in (None, False, ad_checkpoint.Recompute):
            params = fresh(types_of(inputs))
            node = Node(op, params, fresh(map(_type, eqn.outvars)), self.source(eqn))
            op = ops.Call(Graph(params, (node,), node.outputs, op.name), ops.Keep())
        return self.emit(op, eqn, inputs)

    def offloaded(self, value: Atom, source: Source) -> Atom:
        """Only its copy on the host is kept, so the backward pass fetches that."""
        send = ops.Call(_snippet(jax.device_put, (value.type,), (HOST,)), ops.Keep())
        (kept,) = self.builder.emit(send, [value], send.graph.output_types, source)
        return apply(self.builder, jax.device_put, [kept], source, DEVICE)

    def jit(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        jaxpr, outer_caller = eqn.params["jaxpr"], self.caller
        if not _is_users(jaxpr):
            self.caller = self.source(eqn)
        inputs = self.constrain(inputs, eqn.params["in_shardings"], eqn)
        outputs = self.constrain(self.inline(jaxpr, eqn, inputs), eqn.params["out_shardings"], eqn)
        self.caller = outer_caller
        return outputs

    def constrain(self, atoms: list[Atom], shardings: Sequence[Any], eqn: JaxprEqn) -> list[Atom]:
        return [
            apply(self.builder, constrain, [atom], self.source(eqn), sharding)
            if isinstance(sharding, jax.sharding.Sharding)
            else atom
            for atom, sharding in zip(atoms, shardings, strict=True)
        ]

    def call(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        return self.inline(eqn.params["call_jaxpr"], eqn, inputs)

    def checkpoint(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        if eqn.params["differentiated"]:  # Part of a `jax.grad`'s backward pass.
            flags = jax_compat.barred_operands(eqn.params, len(inputs))
            return self.inline(eqn.params["jaxpr"], eqn, self.fenced(eqn, inputs, flags))
        policy = eqn.params["policy"] or jax.checkpoint_policies.nothing_saveable
        graph = self.subgraph(eqn.params["jaxpr"], eqn, "checkpoint", policy=policy)
        return self.emit(ops.Call(graph, ops.Recompute()), eqn, inputs)

    def barrier(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        """As a `Fence`, which passes can slice and narrow."""
        return self.fenced(eqn, inputs, [True] * len(inputs))

    def fenced(self, eqn: JaxprEqn, inputs: list[Atom], flags: Sequence[bool]) -> list[Atom]:
        """A checkpoint's operands, behind the barrier that JAX would give them."""
        held = [x for x in selected(inputs, flags) if not is_ref(x.type)]
        if not held:
            return inputs
        passed = iter(self.builder.emit(ops.Fence(), held, types_of(held), self.source(eqn)))
        return [next(passed) if x in held and flag else x for x, flag in zip(inputs, flags)]

    def custom(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        original = ops.Prim.of(eqn.primitive, eqn.params, eqn.ctx, eqn.effects)
        nothing = jax.checkpoint_policies.nothing_saveable
        name, outer_caller = jax_compat.name_of(eqn.primitive, eqn.params), self.caller
        if not _is_users(jax_compat.custom_body(eqn.params)):
            self.caller = self.source(eqn)
        with keeping_width(*types_of(inputs)):
            jaxpr = jax_compat.custom_program(eqn)
        graph = self.subgraph(jaxpr, eqn, name, policy=nothing)
        self.caller = outer_caller
        return self.emit(ops.Custom(without_custom_rules(graph), original, original), eqn, inputs)

    def cond(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        branches = tuple(self.subgraph(jaxpr, eqn, "branch") for jaxpr in eqn.params["branches"])
        return self.emit(ops.Cond(branches, eqn.params.get("branches_platforms")), eqn, inputs)

    def scan(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        params = eqn.params
        consts, carries = jax_compat.scan_counts(params)
        token_at = (consts + carries, carries)
        body = self.subgraph(params["jaxpr"], eqn, "body", token_at)
        carries += _has_effects(eqn)
        op = ops.Scan(body, params["length"], consts, carries, params["reverse"], params["unroll"])
        return self.emit(op, eqn, inputs, token_at)

    def carryless_scan(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        """Only a jaxpr that was traced outside anfgrad holds one."""
        loop = functools.partial(jax_compat.carryless_scan, eqn.params)
        with keeping_width(*types_of(inputs)):
            return self.inline(jax.make_jaxpr(loop)(*types_of(inputs)), eqn, inputs)

    def while_loop(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        test_jaxpr, body_jaxpr = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        test_consts, body_consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        consts = test_consts + body_consts
        test = self.subgraph(test_jaxpr, eqn, "test")
        body = self.subgraph(body_jaxpr, eqn, "body")
        if test.outputs[0].type.shape or test.effects:
            # On a carry that is not its own, a lane might hang or fail a check.
            is_total = not body.effects and body.features.isdisjoint(
                (ops.While, jax_compat.PURE_CALLBACK)
            )

            def loop(*args: Any) -> Sequence[Any]:
                return plain_loop(
                    lambda carry: jaxpr_as_fun(test_jaxpr)(*args[:test_consts], *carry)[0],
                    lambda carry: jaxpr_as_fun(body_jaxpr)(*args[test_consts:consts], *carry),
                    list(args[consts:]),
                    may_borrow=is_total,
                )

            with for_our_code(*types_of(inputs)):
                return self.run(jax.make_jaxpr(loop)(*types_of(inputs)), inputs)
        unread = fresh(types_of(inputs[:consts]))
        test_params = (
            *test.params[:test_consts],
            *unread[test_consts:],
            *test.params[test_consts:],
        )
        test = test.with_params(test_params).with_outputs(test.outputs[:1])
        body = body.with_params((*unread[:test_consts], *body.params))
        return self.emit(ops.While(test, body, consts), eqn, inputs)

    def ours(self, eqn: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        op, input_types, output_types = (eqn.params[key] for key in ("op", "inputs", "outputs"))
        on_state = isinstance(op, ops.Load | ops.Assign)
        independent = on_state and op.parameter not in self.writes
        token = self.token if independent or TOKEN not in input_types else self.join()
        operands = with_tokens(inputs, input_types, token)
        results = self.builder.emit(op, operands, output_types, self.source(eqn))
        for result in results:
            if result.type is TOKEN and on_state:
                self.writes[op.parameter] = result
            elif result.type is TOKEN:
                self.token = result
        return [result for result in results if result.type is not TOKEN]


_HANDLERS: dict[str, Callable[[_Importer, JaxprEqn, list[Atom]], Sequence[Atom]]] = {
    jax_compat.JIT: _Importer.jit,
    **dict.fromkeys(jax_compat.PLAIN_CALLS, _Importer.call),
    jax_compat.CHECKPOINT: _Importer.checkpoint,
    jax_compat.CUSTOM_JVP: _Importer.custom,
    jax_compat.CUSTOM_VJP: _Importer.custom,
    "cond": _Importer.cond,
    "scan": _Importer.scan,
    jax_compat.CARRYLESS_SCAN: _Importer.carryless_scan,
    "while": _Importer.while_loop,
    carrier_p.name: _Importer.ours,
}


def _type(atom: JaxVar | Literal) -> Type:
    return cast(Type, atom.aval)


def _is_users(jaxpr: ClosedJaxpr) -> bool:
    return is_users_file(jax_compat.defining_file(jaxpr))


def _has_effects(eqn: JaxprEqn) -> bool:
    return bool(effects.observable(eqn.primitive, eqn.effects))


def _policy_answer(policy: Callable[..., Any], eqn: JaxprEqn) -> object:
    return policy(eqn.primitive, *(var.aval for var in eqn.invars), **eqn.params)


def constrain(x: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    if getattr(sharding, "mesh", jax.sharding.get_abstract_mesh()).explicit_axes:
        return jax.sharding.reshard(x, sharding)  # type: ignore[no-any-return]
    return lax.with_sharding_constraint(x, sharding)  # type: ignore[no-any-return]
