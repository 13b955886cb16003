"""Notice when code under a traced condition changes a Python object.

Tracing runs each branch once and each loop body about once, whatever happens at run time, so such a
change would give a wrong number. A `Watch` records every object that the code can get hold of, and
compares afterwards. It needs no help from the code that makes the change.
"""

import collections
import random
import sys
from collections.abc import Iterable
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from anfgrad.ir.source import is_users_function, library_of
from anfgrad.tracer.control_flow.object_state import (
    OPAQUE_LIBRARIES,
    SCALARS,
    Global,
    first_change,
    state_of,
)
from anfgrad.tracer.objects import Part, closure_cells
from anfgrad.tracer.python_compat import MEMOISED, mentioned_names

# How an object was reached: the route to its owner, then a part's format and key.
Route: TypeAlias = "tuple[Route, str, Any] | None"


class Watch:
    def __init__(self, blocks: Iterable[object], carried: Iterable[CellType] = ()) -> None:
        """Watch all that `blocks` can reach, except for the binding of the `carried` variables."""
        self._may_change = {id(cell) for cell in carried}
        self._found: dict[int, tuple[object, Route]] = {}  # By id.
        self._states: list[tuple[object, list[Part]]] = []
        self._names: set[str] = set()
        self._modules: list[ModuleType] = []
        self._globals: dict[tuple[int, str], Global] = {}
        self._pending: collections.deque[tuple[object, Route]] = collections.deque()
        self._pending.extend((block, None) for block in blocks)
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for module in self._modules:
                self._watch_globals(vars(module), self._names & vars(module).keys())
        if "random" in self._names:  # These modules' functions are methods of a hidden generator.
            self._visit(random.random.__self__, _variable("random"))  # type: ignore[attr-defined]
            self._visit(np.random.random.__self__, _variable("np.random"))  # type: ignore[attr-defined]

    def __contains__(self, value: object) -> bool:
        return id(value) in self._found

    def name_of(self, value: object) -> str:
        text, route = "", self._found[id(value)][1]
        while route:
            route, step, key = route
            text = step.format(key) + text
        return text

    def changed(self) -> str | None:
        """The name of an object that has changed, if one has."""
        for value, before in self._states:
            change = first_change(before, state_of(value))
            if change is not None:
                return self.name_of(value) + change
        return None

    def _visit(self, value: object, route: Route) -> None:
        if id(value) in self._found:
            return
        self._found[id(value)] = value, route
        if isinstance(value, ModuleType):
            if library_of(value.__name__) is None:
                self._modules.append(value)
            return
        if isinstance(value, FunctionType):
            self._visit_function(value)
        state = state_of(value)
        if state is None:
            return
        if isinstance(value, MEMOISED):  # Its memo may grow, but the results in it must not change.
            self._may_change.update(id(part) for _, _, part in state if type(part) is dict)
        elif id(value) not in self._may_change:
            self._states.append((value, state))
        self._pending.extend(
            (part, (route, step, key)) for step, key, part in state if type(part) not in SCALARS
        )

    def _visit_function(self, function: FunctionType) -> None:
        if library_of(function.__globals__.get("__name__")) in OPAQUE_LIBRARIES:
            return
        for name, cell in closure_cells(function).items():
            self._pending.append((cell, _variable(name)))
        if is_users_function(function):
            names = mentioned_names(function.__code__)
            if "globals" in names:
                names |= function.__globals__.keys() - {"__builtins__"}
            self._names |= names
            self._watch_globals(function.__globals__, names)
            imported = (sys.modules[name] for name in names if name in sys.modules)
            self._pending.extend((module, None) for module in imported)

    def _watch_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            if (id(namespace), name) not in self._globals:
                variable = self._globals[id(namespace), name] = Global(namespace, name)
                self._pending.append((variable, _variable(name)))


def _variable(name: str) -> Route:
    return None, "{}", name
