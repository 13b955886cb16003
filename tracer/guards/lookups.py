"""What Python does to find an attribute or to make a call, worked out without running any code."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from anfgrad.ir.source import is_users_function, library_of
from anfgrad.tracer.control_flow.definitions import NoSourceError, find_definition
from anfgrad.tracer.control_flow.reach import own_code
from anfgrad.tracer.guards.guard import MISSING
from anfgrad.tracer.objects import cell_value, closure_cells, instance_fields

MUTABLE = (dict, list, set)
MUTATORS = frozenset({"add", "append", "clear", "extend", "insert", "update"})
_MOST_WRAPPERS = 6


def callees(value: Any) -> Iterator[Any]:
    """`value`, what a call of it goes on to call, and so on."""
    for _ in range(_MOST_WRAPPERS):
        if value is None:
            return
        yield value
        value = _callee(value)


def _callee(value: Any) -> Any:
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.partial | functools.cached_property):
        return value.func
    if not callable(value) or library_of(type(value).__module__) == "anfgrad":
        return None
    fields = instance_fields(value)
    return fields.get("__wrapped__", inspect.getattr_static(type(value), "__call__", None))


def wrapped_callables(wrapper: Any) -> list[Any]:
    """What a library's function or callable object holds to call. The user's would report it."""
    parts = list(instance_fields(wrapper).values())
    if isinstance(wrapper, FunctionType):
        parts += [cell_value(cell, None) for cell in closure_cells(wrapper).values()]
        is_users = is_users_function(wrapper)
    else:
        is_users = library_of(type(wrapper).__module__) is None
    return [] if is_users or isinstance(wrapper, type) else list(filter(callable, parts))


def forwarded_to(wrapper: FunctionType) -> list[Any]:
    """The `f` of each `f(*args, **kwargs)` in a decorator, if it has no other use for those two."""
    code = own_code(wrapper)
    if not code.co_freevars:
        return []
    try:
        node = find_definition(code, wrapper.__globals__).node
    except NoSourceError:
        return []
    packed = {parameter.arg for parameter in (node.args.vararg, node.args.kwarg) if parameter}
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
    fixed = set(code.co_freevars) - {n.id for n in names if not isinstance(n.ctx, ast.Load)}
    passed: dict[ast.AST, str] = {}
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in fixed:
            passed |= {a.value: call.func.id for a in call.args if isinstance(a, ast.Starred)}
            passed |= {k.value: call.func.id for k in call.keywords if k.arg is None}
    uses = [name for name in names if name.id in packed]
    if not (packed.isdisjoint(code.co_cellvars) and all(use in passed for use in uses)):
        return []
    cells = closure_cells(wrapper)
    return [cell_value(cells[passed[use]], None) for use in uses]


def is_self_of(function: FunctionType, value: Any) -> bool:
    members = (vars(base).get(function.__name__) for base in type(value).__mro__)
    return function.__code__.co_argcount > 0 and any(
        (member.fget if isinstance(member, property) else member) is function for member in members
    )


def is_stored(owner: Any, key: str, found: Any) -> bool:
    """Whether reading the attribute runs no code, and gives the same object each time."""
    if found is MISSING:
        return not isinstance(owner, ModuleType) and not hasattr(type(owner), "__getattr__")
    if isinstance(found, MemberDescriptorType):
        return not isinstance(owner, type)
    if isinstance(owner, type):
        return isinstance(found, FunctionType) or not hasattr(type(found), "__get__")
    is_own = instance_fields(owner).get(key, MISSING) is found
    intercepts = isinstance(type(owner).__getattribute__, FunctionType)
    return not intercepts and (is_own or not hasattr(type(found), "__get__"))
