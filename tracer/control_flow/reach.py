"""Find the user's functions behind a value, and lend them their converted code for one trace.

A function is converted in place, by setting its `__code__`, and gets its own code back when the
trace ends. Its identity never changes. So JAX's caches and pytree definitions see the same function
as ever, and the conversion also holds when a library calls it: from a `jax.jit` wrapper that cannot
be rebuilt, from Flax's method wrappers, or from a layer inside `Sequential`.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from anfgrad.tracer.control_flow.libraries import is_users_function, library_of, users_classes
from anfgrad.tracer.control_flow.recompile import converted_code, is_converted

_INERT = (jax.core.Tracer, int, float, str, type(None), slice, np.ndarray, np.generic, np.dtype)
_INERT += (BuiltinFunctionType, ModuleType, jax.Array)  # type: ignore[assignment]
_CONTAINERS = (list, tuple, dict)
_MOST_ITEMS = 256  # Of one container. Every call pays this, and data sets are passed around too.
_MOST_NESTING = 2
_DEEPER_IN_OBJECTS = 3  # An object is visited once in a trace, so it can be searched further.

_lock = threading.Lock()
_loans: dict[FunctionType, tuple[CodeType, CodeType, set["Reach"]]] = {}


class Reach:
    def __init__(self) -> None:
        self._visited: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._borrowers: list[FunctionType] = []

    def add(self, value: Any, nesting: int = 0) -> None:
        if isinstance(value, _INERT):
            return
        if isinstance(value, _CONTAINERS):
            if type(value) not in _CONTAINERS:
                self.add(type(value))
            if nesting < _MOST_NESTING:
                items = dict.values(value) if isinstance(value, dict) else _items(value)
                for item in itertools.islice(items, _MOST_ITEMS):
                    self.add(item, nesting + 1)
        elif isinstance(value, MethodType):
            self.add(value.__func__)
            self.add(value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, property):
            self.add((value.fget, value.fset))
        elif self._first_visit(value):
            for part in self._parts(value):
                self.add(part, -_DEEPER_IN_OBJECTS)

    def release(self) -> None:
        with _lock:
            for function in self._borrowers:
                own, converted, holders = _loans[function]
                holders.remove(self)
                if not holders:
                    del _loans[function]
                    if function.__code__ is converted:
                        function.__code__ = own

    def _first_visit(self, value: Any) -> bool:
        if id(value) in self._visited:
            return False
        try:
            self._visited[id(value)] = value
        except TypeError:  # It has slots, so its class is all that there is to look at.
            self.add(type(value))
            return False
        return True

    def _parts(self, value: Any) -> list[Any]:
        """What unconverted code could call, given this value."""
        if isinstance(value, FunctionType):
            if is_users_function(value) and self._convert(value):
                return []  # It reaches its own callees as it runs.
            return [vars(value).get("__wrapped__"), *closure_values(value).values()]
        if isinstance(value, type):
            # Flax can be told to call any method, by name.
            is_flax = any(library_of(base.__module__) == "flax" for base in value.__mro__)
            return [
                member
                for base in users_classes(value)
                for name, member in vars(base).items()
                if _is_called_implicitly(name, member) or (is_flax and callable(member))
            ]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        library = library_of(type(value).__module__)
        fields = list(instance_fields(value).values())
        if library == "equinox":  # Its wrappers keep the function flattened, behind a property.
            fields.append(getattr(value, "__wrapped__", None))
        if library in ("equinox", "flax") or (library and callable(value)):
            return [type(value), *fields]
        if library is None:
            return [type(value), *(fields if callable(value) else filter(callable, fields))]
        return [value.func] if isinstance(value, functools.cached_property) else []

    def _convert(self, function: FunctionType) -> bool:
        with _lock:
            if function not in _loans:
                converted = converted_code(function)
                if converted is None:
                    return is_converted(function.__code__)
                _loans[function] = function.__code__, converted, set()
                function.__code__ = converted
            _loans[function][2].add(self)
        self._borrowers.append(function)
        return True


def instance_fields(value: object) -> dict[str, Any]:
    """An object's own attributes, read without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            values[name] = cell.cell_contents
    return values


def _items(value: list | tuple) -> Any:
    return list.__iter__(value) if isinstance(value, list) else tuple.__iter__(value)


def _is_called_implicitly(name: str, member: object) -> bool:
    if isinstance(member, property | functools.cached_property):
        return True
    return name.startswith("__") and callable(member)
