"""Refuses a step of its own under one of JAX's transforms, unless that only asks for shapes.

`jax.eval_shape` and `jax.jit` trace alike. So the refusal is an identity, which raises once
anything runs, lowers or transforms it.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import here
from anfgrad.tracer.context import is_capturing

_refusal_p = Primitive("anfgrad_own_step")
_refusal_p.multiple_results = True


def _refuse(*_: Any, option: str, line: str | None) -> NoReturn:
    raise CompileError(
        f"a function with {option} is called inside another transform, where it is not a step of "
        "its own.",
        "Put the option on the outermost ag.compile, and use ag.grad within it.",
        line,
    )


def for_shapes_only(option: str, call: Callable[[], Any]) -> Any:
    params = {"option": option, "line": here()}
    if is_capturing():
        _refuse(option=option, line=here())
    _refusal_p.bind(**params)  # Under `jax.grad` or `jax.vmap`, this runs at once.
    return jax.tree.map(
        lambda x: _refusal_p.bind(x, **params)[0] if isinstance(x, jax.core.Tracer) else x, call()
    )


_refusal_p.def_impl(_refuse)
_refusal_p.def_abstract_eval(lambda *types, **_: types)
mlir.register_lowering(_refusal_p, _refuse)
ad.primitive_jvps[_refusal_p] = batching.primitive_batchers[_refusal_p] = _refuse
