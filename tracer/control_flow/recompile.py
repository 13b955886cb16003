"""Turn a function's code into converted code that fits the same function object."""

import ast
import builtins
import re
import weakref
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from anfgrad.tracer.context import is_converting
from anfgrad.tracer.control_flow import syntax
from anfgrad.tracer.control_flow.definitions import (
    NoSourceError,
    compile_quietly,
    find_definition,
    future_flags,
)
from anfgrad.tracer.control_flow.rewrite import BLOCK_PREFIX, Rewriter
from anfgrad.tracer.control_flow.rewrite_expressions import RUNTIME
from anfgrad.tracer.python_compat import names_of, nested_code, with_constants

# `converted_code` with its runtime given. The runtime converts callees, so it is passed down.
Converter = Callable[[CodeType, dict[str, Any]], CodeType | None]

_FACTORY, _FUNCTION = "<factory>", "<function>"
_BLOCK_IN_QUALNAME = re.compile(rf"{BLOCK_PREFIX}\d+>\.<locals>\.")

# By id, because equal code objects may come from different files. An entry goes with its code.
_converted: dict[int, CodeType] = {}
_refusals: dict[int, str] = {}
_already_converted: dict[int, None] = {}


def converted_code(
    runtime: ModuleType, code: CodeType, namespace: dict[str, Any]
) -> CodeType | None:
    """Code that calls `runtime`, for a function with this code and these globals.

    None if the code is converted already, cannot be, or is not to be.
    """
    key = id(code)
    if key in _already_converted or key in _refusals or not is_converting():
        return None
    if key not in _converted:
        try:
            result = _convert(runtime, code, namespace)
        except NoSourceError as error:
            _remember(_refusals, code, str(error))
            return None
        except RecursionError:
            return None  # An expression too deep to rewrite still runs as it is.
        for part in nested_code(result):
            _remember(_already_converted, part, None)
        _remember(_converted, code, result)
    return _converted[key]


def is_converted(code: CodeType) -> bool:
    return id(code) in _already_converted


def is_conversion_of(code: CodeType, original: object) -> bool:
    return _converted.get(id(original)) is code


def why_not_converted(code: CodeType) -> str | None:
    return _refusals.get(id(code))


def _remember(table: dict[int, Any], code: CodeType, value: object) -> None:
    table.setdefault(id(code), value)  # Of two threads that convert it at once, the first wins.
    weakref.finalize(code, table.pop, id(code), None)


def _convert(runtime: ModuleType, code: CodeType, namespace: dict[str, Any]) -> CodeType:
    node, class_name = find_definition(code, namespace)
    unshadowed_builtins = vars(builtins).keys() - namespace.keys() - {*code.co_freevars}
    parameters = frozenset(part.arg for part in ast.walk(node) if isinstance(part, ast.arg))
    outer_names = names_of(code).outer - unshadowed_builtins
    rewriter = Rewriter(code.co_filename, class_name, outer_names, parameters)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    # The function object keeps the defaults, so no code for them is wanted here.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.Lambda):
        rewriter.visit(node)
        inner: Any = syntax.define(_FUNCTION, node.args, [ast.Return(node.body)])
    else:
        rewriter.rewrite_body(node)
        inner = syntax.define(_FUNCTION, node.args, node.body)
        inner.__class__ = type(node)
    start = int(ast.get_docstring(inner) is not None)
    first = [syntax.load(argument.arg) for argument in (*node.args.posonlyargs, *node.args.args)]
    inner.body.insert(start, ast.Expr(rewriter.runtime("entered", *first[:1])))
    if code.co_freevars:  # The function's closure must still fit, even if a name is now unused.
        inner.body.insert(start, ast.Nonlocal(list(code.co_freevars)))

    outer: Any = syntax.define(_FACTORY, syntax.parameters(*code.co_freevars), [inner])
    if class_name:
        wrapper: Any = ast.parse(f"class {class_name}: pass").body[0]
        wrapper.body = [syntax.located(outer, node)]
        outer = wrapper
    module = ast.Module([syntax.located(outer, node)], [])
    compiled = compile_quietly(module, code.co_filename, future_flags(code))
    result = next(part for part in nested_code(compiled) if part.co_name == _FUNCTION)
    if result.co_freevars != code.co_freevars:
        raise NoSourceError("it uses super() in a way that cannot be converted")
    constants = {RUNTIME: runtime, **rewriter.sites}
    return _finish(result, constants, result.co_qualname, code.co_qualname, code.co_name)


def _finish(
    code: CodeType, constants: dict[str, Any], prefix: str, qualname: str, name: str
) -> CodeType:
    """Fill in the constants that have no literal, and give blocks their function's name."""

    def renamed(text: str) -> str:
        return _BLOCK_IN_QUALNAME.sub("", text.replace(prefix, qualname))

    if code.co_name != _FUNCTION and not code.co_name.startswith(BLOCK_PREFIX):
        name = code.co_name

    def finished(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _finish(constant, constants, prefix, qualname, name)
        if isinstance(constant, str):  # A class body holds its own qualified name.
            return constants.get(constant, renamed(constant) if prefix in constant else constant)
        return constant

    return with_constants(code, finished).replace(
        co_name=name, co_qualname=renamed(code.co_qualname)
    )
