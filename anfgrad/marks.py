"""`cell`, `recompute` and `no_recompute`: each makes a function's body one marked call."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from anfgrad.compiler.closed import Closed, close
from anfgrad.ir import ops
from anfgrad.ir.carrier import with_tokens, without_tokens
from anfgrad.ir.errors import refuse
from anfgrad.ir.evaluator import Stager
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.tracer.functions import name_of, require_function
from anfgrad.tracer.nnx.calls import Copies, Originals, with_owner
from anfgrad.tracer.signature import ArgumentSet

P = ParamSpec("P")
R = TypeVar("R")


def cell(fn: Callable[P, R]) -> Callable[P, R]:
    """Differentiate, optimise and compile `fn` once for all the calls that trace alike."""
    return _marked(fn, ops.Cell())


def recompute(
    fn: Callable[P, R] | None = None,
    *,
    outputs: bool = False,
    policy: Callable[..., Any] | None = None,
    prevent_cse: bool | Sequence[Any] = True,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Any:
    """Recompute `fn`'s intermediates in the backward pass; with `outputs=True`, its outputs too.

    The other options are those of `jax.checkpoint`. Without `fn`, the result is a decorator.
    """
    if policy is not None and not callable(policy):
        refuse(f"`policy` is {policy!r}.", "Give a function, as from jax.checkpoint_policies.")
    if not all(isinstance(flag, bool) for flag in jax.tree.leaves(prevent_cse)):
        refuse(f"`prevent_cse` is {prevent_cse!r}.", "Give a bool, or a tuple of them.")
    mark, has_barrier = ops.Recompute(outputs), prevent_cse is not False

    def as_checkpoint(closed: Closed) -> Any:
        call = functools.partial(_checkpoint, closed, policy, has_barrier)
        if not (outputs or closed.graph.effects):
            return call()
        # Within a call of ours, the checkpoint is out of reach of JAX, which would repeat prints.
        return _with_mark(close(call, [], closed.graph.name), mark).call([], None)

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        require_function(fn, "ag.recompute")
        # Every argument reaches `fn` as it is, so these only need to exist.
        ArgumentSet(fn, static_argnums, static_argnames, "static")
        return _marked(fn, mark) if policy is None and has_barrier else _traced(fn, as_checkpoint)

    return decorate if fn is None else decorate(fn)


def no_recompute(fn: Callable[P, R]) -> Callable[P, R]:
    """Keep what `fn` computes, under `recompute` and under any budget. The innermost mark wins."""
    return _marked(fn, ops.Keep())


def _marked(fn: Callable[P, R], mark: ops.Mark) -> Callable[P, R]:
    return _traced(fn, lambda closed: closed.call([], mark))


def _checkpoint(closed: Closed, policy: Callable[..., Any] | None, prevent_cse: bool) -> Any:
    """The call as a `jax.checkpoint`, whose policy both our gradients and JAX's obey."""
    graph = closed.lifted[0]

    def run(*arrays: Any) -> list[Any]:
        return without_tokens(Stager().run(graph, with_tokens(arrays, graph.param_types)))

    checkpoint = jax.checkpoint(run, policy=policy, prevent_cse=prevent_cse)
    return closed.commit(checkpoint(*without_tokens(closed.operands([]))))


def _with_mark(closed: Closed, mark: ops.Recompute) -> Closed:
    """`closed` is one checkpoint. A second mark around that would recompute it twice."""
    nodes = tuple(
        node._replace(op=ops.Call(node.op.graph, mark)) if isinstance(node.op, ops.Call) else node
        for node in closed.graph.nodes
    )
    return dataclasses.replace(closed, graph=dataclasses.replace(closed.graph, nodes=nodes))


def _traced(fn: Callable[P, R], emit: Callable[[Closed], Any]) -> Callable[P, R]:
    @functools.wraps(fn, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_tracing():
            return fn(*args, **kwargs)
        # Every call is traced, and the arrays that it reads become its inputs. So calls share a
        # graph only if they do the same, whatever closure, global or attribute they consulted.
        originals = Originals((args, with_owner(fn, kwargs)))
        closed = close(lambda: Copies(originals.packed).call(fn), [], name_of(fn))
        return originals.finish(emit(closed))

    return call
