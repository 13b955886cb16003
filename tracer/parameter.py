"""Mutable device state."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from anfgrad.ir import ops
from anfgrad.ir.carrier import carry
from anfgrad.ir.errors import CompileError
from anfgrad.ir.source import here
from anfgrad.ir.types import TOKEN, Type, show
from anfgrad.tracer.context import is_tracing

# Held from reading Parameters to writing them, so that calls from two threads lose no update.
STATE_LOCK = threading.RLock()


class Storage:
    """A Parameter's buffer, for the runtime."""

    __slots__ = ("array", "is_shared")

    def __init__(self, array: jax.Array) -> None:
        self.array = array
        # Someone else may hold `array`, so a step must copy it before writing in place.
        self.is_shared = True


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        values = [_plain(operand) for operand in operands]
        return function(*(reversed(values) if reflected else values))

    return method


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Parameter) else value


class Parameter:
    """An array that compiled functions read and write in place, as plain Python would.

    Its shape and dtype are fixed. Close over it, keep it in an object, or pass it as an argument.
    """

    __array_ufunc__ = None  # So that NumPy's operators defer to ours.

    def __init__(self, value: Any, name: str | None = None) -> None:
        if is_tracing():
            raise CompileError(
                "a Parameter is being created inside a compiled or transformed function.",
                "Create it outside, and assign to it here.",
                here(),
            )
        array = jnp.asarray(_plain(value))
        self.name = name
        self.storage = Storage(array.astype(array.dtype) if array.weak_type else array)
        self.type: Type = jax.typeof(self.storage.array)
        self.placement = array.sharding if array.committed else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def value(self) -> jax.Array:
        """The latest value. The array stays valid whatever is assigned later."""
        if is_tracing():
            return carry(ops.Load(self), [None], [self.type])[0]  # type: ignore[no-any-return]
        with STATE_LOCK:
            if self.storage.array.is_deleted():
                raise RuntimeError(
                    f"{self!r} has no value: a step failed while writing it in place, or its "
                    "`.value` was donated. Assign it again, for instance from a checkpoint."
                )
            self.storage.is_shared = True
            return self.storage.array

    @value.setter
    def value(self, value: Any) -> None:
        self.assign(value)

    def assign(self, value: Any) -> None:
        array = jnp.asarray(_plain(value))
        if array.weak_type and jnp.result_type(array, self.dtype) == self.dtype:
            array = array.astype(self.dtype)
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise CompileError(
                f"cannot assign {show(jax.typeof(array))} to {self!r}.",
                "A Parameter keeps its shape and dtype: reshape or cast the value first.",
                here(),
            )
        if is_tracing():
            carry(ops.Assign(self), [array, None], [TOKEN])
            return
        if array.committed or self.placement:
            array = jax.device_put(array, self.placement or self.storage.array.sharding)
        with STATE_LOCK:
            self.storage.array, self.storage.is_shared = array, True

    def assign_add(self, value: Any) -> None:
        with STATE_LOCK:
            self.assign(self.value + _plain(value))

    def assign_sub(self, value: Any) -> None:
        with STATE_LOCK:
            self.assign(self.value - _plain(value))

    def __repr__(self) -> str:
        return f"Parameter({show(self.type)}{f', name={self.name!r}' if self.name else ''})"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CompileError(
            f"{self!r} is used where an array is expected.", "Use its `.value`.", here()
        )

    __jax_array__ = __array__ = __bool__ = _refuse

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _operator(operator.matmul, True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)
    __getitem__ = _operator(operator.getitem)
