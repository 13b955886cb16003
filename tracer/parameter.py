"""Mutable device state."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from anfgrad.ir import ops
from anfgrad.ir.carrier import carry
from anfgrad.ir.errors import refuse
from anfgrad.ir.jax_compat import is_tracing
from anfgrad.ir.memory_spaces import copied, is_on_host, on_device
from anfgrad.ir.types import TOKEN, Type, device_type, show
from anfgrad.tracer.context import is_capturing
from anfgrad.tracer.leaves import NUMBERS, is_array
from anfgrad.tracer.locks import STATE_LOCK, Claim, run_exclusively


def transaction(parameters: Sequence[Parameter]) -> contextlib.AbstractContextManager[Any]:
    """Keeps other threads from updating these Parameters. A trace touches no buffer."""
    return contextlib.nullcontext() if is_tracing() else Claim(lambda: parameters)


class Storage:
    """A Parameter's buffer, for the runtime."""

    __slots__ = ("array", "is_shared")
    moves = 0  # Counts every `Parameter.move`. While it is the same, a step rechecks no placement.

    def __init__(self, array: jax.Array) -> None:
        self.array = array
        # Someone else may hold `array`, so a step must copy it before writing in place.
        self.is_shared = True

    def replace(self, array: jax.Array) -> None:
        self.array, self.is_shared = array, False


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        values = [_value_of(operand) for operand in operands]
        return function(*(reversed(values) if reflected else values))

    return method


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Without these, `self.count += 1` would replace the Parameter, and lose the update."""

    def method(parameter: Parameter, operand: Any) -> Parameter:
        with transaction([parameter, operand] if isinstance(operand, Parameter) else [parameter]):
            parameter.assign(function(_value_of(parameter), _value_of(operand)))
        return parameter

    return method


def _equality(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """By value against an array or a number. Two Parameters are equal only if they are one."""

    def method(parameter: Parameter, other: Any) -> Any:
        by_value = is_array(other) or isinstance(other, NUMBERS)
        return function(_value_of(parameter), other) if by_value else NotImplemented

    return method


def _as_array(value: Any) -> jax.Array:
    """A NumPy array is copied, since its owner may go on to change it."""
    value = _value_of(value)
    return value if isinstance(value, jax.Array) else jnp.array(value)


def _is_weak(array: jax.Array) -> bool:
    return jax.typeof(array).weak_type


def _value_of(value: Any) -> Any:
    return on_device(value.value) if isinstance(value, Parameter) else value


def _require_outside() -> None:
    if is_tracing():
        refuse(
            "a Parameter is being created inside a compiled or transformed function.",
            "Create it outside, and assign to it here.",
        )


class _PointsAtValue(type):
    """JAX names the type of an argument that it cannot take, so this puts the advice there.

    Defining `__jax_array__` would not do: JAX refuses that too, with advice that is wrong here.
    """

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}' (for its array, use .value)>"


class Parameter(metaclass=_PointsAtValue):
    """An array that compiled functions read and write in place, as plain Python would.

    Its shape and dtype are fixed. Close over it, keep it in an object, or pass it as an argument.
    """

    __array_ufunc__ = None  # So that NumPy's operators defer to ours.

    def __init__(self, value: Any, name: str | None = None) -> None:
        _require_outside()
        array = _as_array(value)
        self.name = name
        self.storage = Storage(array.astype(array.dtype) if _is_weak(array) else array)
        self.type: Type = device_type(jax.typeof(self.storage.array))
        self.placement = array.sharding if array.committed else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def value(self) -> jax.Array:
        """The latest value. The array stays valid whatever is assigned later."""
        if is_tracing():
            return carry(ops.Load(self), [None], [self.type])[0]
        self._require_run_time()
        with STATE_LOCK:
            if self.storage.array.is_deleted():
                raise RuntimeError(
                    f"{self!r} has no value: a step failed while writing it in place, or its "
                    "`.value` or its first value was donated. Assign it again, for instance from a "
                    "checkpoint."
                )
            self.storage.is_shared = True
            array = self.storage.array
        return on_device(array) if jax.config.jax_disable_jit else array  # type: ignore[attr-defined,no-any-return]

    @value.setter
    def value(self, value: Any) -> None:
        self.assign(value)

    def assign(self, value: Any) -> None:
        array = _as_array(value)
        if _is_weak(array) and jnp.result_type(array, self.dtype) == self.dtype:
            array = array.astype(self.dtype)
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            refuse(
                f"cannot assign {show(jax.typeof(array))} to {self!r}.",
                "A Parameter keeps its shape and dtype: reshape or cast the value first.",
            )
        if is_tracing():
            carry(ops.Assign(self), [array, None], [TOKEN])
            return
        self._require_run_time()
        if array.committed or self.placement:
            array = jax.device_put(array, self.placement or self.storage.array.sharding)
        # With a buffer of its own, it outlives the donation of what it was given.
        with jax.debug_nans(False), jax.debug_infs(False):
            array = copied(array)
        run_exclusively((self,), self.storage.replace, array)

    def move(self, sharding: jax.sharding.Sharding) -> None:
        """Keep the value, and every later one, with this sharding."""
        with Claim(lambda: (self,)), STATE_LOCK:
            is_copied = is_on_host(sharding) != is_on_host(self.placement)
            self.storage.array, self.placement = jax.device_put(self.value, sharding), sharding
            self.storage.is_shared = not is_copied
            Storage.moves += 1

    def assign_add(self, value: Any) -> None:
        self.__iadd__(value)

    def assign_sub(self, value: Any) -> None:
        self.__isub__(value)

    def __getstate__(self) -> dict[str, Any]:
        """Devices cannot be pickled, so it is loaded onto the default one."""
        return vars(self) | {"placement": None}

    def __copy__(self) -> Self:
        _require_outside()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), storage=Storage(self.value))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        for name in vars(self).keys() - {"storage", "type", "placement"}:
            vars(twin)[name] = copy.deepcopy(vars(self)[name], memo)
        return twin

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.value)

    def __repr__(self) -> str:
        return f"Parameter({show(self.type)}{f', name={self.name!r}' if self.name else ''})"

    def _require_run_time(self) -> None:
        if is_capturing():
            refuse(
                f"{self!r} is used under jax.ensure_compile_time_eval, which runs only once.",
                "Use it outside that block.",
            )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse(f"{self!r} is used where an array is expected.", "Use its `.value`.")

    __array__ = __bool__ = __float__ = __int__ = _refuse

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
    __eq__, __ne__ = _equality(operator.eq), _equality(operator.ne)
    __hash__ = object.__hash__
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__, __imatmul__ = _in_place(operator.pow), _in_place(operator.matmul)


def parameters_of(weights: Any) -> list[Parameter]:
    """The distinct leaves of a pytree of Parameters."""
    leaves = jax.tree.leaves(weights)
    for leaf in leaves:
        if not isinstance(leaf, Parameter):
            refuse(
                f"`weights` holds a {type(leaf).__name__}.",
                "It takes a pytree of ag.Parameter; differentiate arrays through `argnums`.",
            )
    return list(dict.fromkeys(leaves))
