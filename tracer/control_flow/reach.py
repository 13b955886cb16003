"""Find the user's functions behind a value, and swap in their converted code for one trace.

A function is converted in place, by setting its `__code__`, and gets its own code back when the
trace ends. Its identity never changes. So JAX's caches and pytree definitions see the same function
as ever, and the conversion also holds when a library calls it: from an existing `jax.jit` wrapper,
from Flax's method wrappers, or from a layer inside `Sequential`.
"""

import functools
import threading
import weakref
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from anfgrad.ir.source import is_users_function, library_of, users_classes
from anfgrad.tracer.control_flow.recompile import Converter, is_converted
from anfgrad.tracer.objects import cell_value, closure_cells, instance_fields, items_of, wrapped_by

_INERT = (jax.core.Tracer, int, float, str, type(None), slice, np.ndarray, np.generic, np.dtype)
_INERT += (BuiltinFunctionType, ModuleType, jax.Array)  # type: ignore[assignment]
_CONTAINERS = (list, tuple, dict)
_DESCRIPTORS = (MethodType, staticmethod, classmethod, property)
_MOST_ITEMS = 256  # Of one container. Each traced call searches its arguments, even a data set.
_MOST_NESTING = 2
_DEEPER_IN_OBJECTS = 3  # An object is visited once in a trace, so it can be searched further.


class _SwappedCode(NamedTuple):
    own: CodeType
    converted: CodeType
    holders: set["Reach"]  # The function gets its own code back when the last of these ends.


_swapped: dict[FunctionType, _SwappedCode] = {}
_lock = threading.Lock()  # For `_swapped` and the `__code__` of the functions in it.


def own_code(function: FunctionType) -> CodeType:
    with _lock:
        return _swapped[function].own if function in _swapped else function.__code__


def functions_running(converted: CodeType) -> list[FunctionType]:
    with _lock:
        return [function for function, code in _swapped.items() if code.converted is converted]


class Reach:
    """The functions that one trace has found and converted."""

    def __init__(self) -> None:
        self._visited: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._borrowers: list[FunctionType] = []

    def add(self, value: object, converter: Converter, nesting: int = 0) -> None:
        """Convert the user's functions that code which holds `value` could call."""
        if isinstance(value, _INERT):
            return
        if isinstance(value, _CONTAINERS):
            if type(value) not in _CONTAINERS:
                self.add(type(value), converter)
            if nesting < _MOST_NESTING:
                for i, (_, _, item) in enumerate(items_of(value)):
                    if i >= _MOST_ITEMS and not callable(item):  # Layers are all searched.
                        break
                    self.add(item, converter, nesting + 1)
        elif isinstance(value, _DESCRIPTORS):
            for _, _, part in wrapped_by(value):
                self.add(part, converter)
        elif id(value) not in self._visited:
            try:
                self._visited[id(value)] = value
            except TypeError:  # It has slots, so its class is all that there is to look at.
                self.add(type(value), converter)
                return
            # A converted function reports its own callees as it runs.
            if not (isinstance(value, FunctionType) and self._swap_code(value, converter)):
                for part in _callable_through(value):
                    self.add(part, converter, -_DEEPER_IN_OBJECTS)

    def release(self) -> None:
        with _lock:
            for function in self._borrowers:
                own, converted, holders = _swapped[function]
                holders.remove(self)
                if not holders:
                    del _swapped[function]
                    if function.__code__ is converted:
                        function.__code__ = own

    def _swap_code(self, function: FunctionType, converter: Converter) -> bool:
        """Give the function converted code if it is the user's, and say if it now has that."""
        if not is_users_function(function):
            return False
        own = own_code(function)
        converted = converter(own, function.__globals__)
        if converted is None:
            return is_converted(own)
        with _lock:
            if function not in _swapped:
                _swapped[function] = _SwappedCode(own, converted, set())
                function.__code__ = converted
            _swapped[function].holders.add(self)
        self._borrowers.append(function)
        return True


def _callable_through(value: object) -> list[object]:
    """The parts of a value that unconverted code could call, or find something to call in."""
    if isinstance(value, FunctionType):
        closed_over = (cell_value(cell, None) for cell in closure_cells(value).values())
        return [instance_fields(value).get("__wrapped__"), *closed_over]
    if isinstance(value, type):
        # Flax can be told to call any method, by name, and Keras calls many.
        is_layer = any(library_of(base.__module__) in ("flax", "keras") for base in value.__mro__)
        return [
            member
            for base in users_classes(value)
            for name, member in vars(base).items()
            if _is_called_implicitly(name, member) or (is_layer and callable(member))
        ]
    if isinstance(value, functools.partial):
        return [part for _, _, part in wrapped_by(value)]
    library = library_of(type(value).__module__)
    fields = list(instance_fields(value).values())
    if library == "equinox":  # Its wrappers keep the function flattened, behind a property.
        fields.append(getattr(value, "__wrapped__", None))
    if library in ("equinox", "flax") or (library and callable(value)):
        return [type(value), *fields]
    if library is None:
        return [type(value), *(fields if callable(value) else filter(callable, fields))]
    return [value.func] if isinstance(value, functools.cached_property) else []


def _is_called_implicitly(name: str, member: object) -> bool:
    if isinstance(member, property | functools.cached_property):
        return True
    return name.startswith("__") and callable(member)
