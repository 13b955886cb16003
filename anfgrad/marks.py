"""`cell`, `recompute` and `no_recompute`: each makes a function's body one marked call."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from anfgrad.compiler.closed import close
from anfgrad.ir import ops
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.tracer.functions import name_of
from anfgrad.tracer.nnx.calls import Copies, Originals, with_owner

P = ParamSpec("P")
R = TypeVar("R")


def cell(fn: Callable[P, R]) -> Callable[P, R]:
    """Differentiate, optimise and compile `fn` once for all the calls that trace alike."""
    return _marked(fn, ops.Cell())


def recompute(fn: Callable[P, R] | None = None, *, outputs: bool = False) -> Any:
    """Recompute `fn`'s intermediates in the backward pass; with `outputs=True`, its outputs too."""
    if fn is None:
        return functools.partial(recompute, outputs=outputs)
    return _marked(fn, ops.Recompute(outputs))


def no_recompute(fn: Callable[P, R]) -> Callable[P, R]:
    """Keep what `fn` computes, under `recompute` and under any budget. The innermost mark wins."""
    return _marked(fn, ops.Keep())


def _marked(fn: Callable[P, R], mark: ops.Mark) -> Callable[P, R]:
    @functools.wraps(fn, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_tracing():
            return fn(*args, **kwargs)
        # Every call is traced, and the arrays that it reads become its inputs. So calls share a
        # graph only if they do the same, whatever closure, global or attribute they consulted.
        originals = Originals((args, with_owner(fn, kwargs)))
        closed = close(lambda: Copies(originals.packed).call(fn), [], name_of(fn))
        return originals.finish(closed.call([], mark))

    return call
