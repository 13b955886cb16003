"""Find a function's syntax tree, and prove that it is the code that the function really runs."""

import __future__

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from anfgrad.tracer.python_compat import Span, body_spans, is_among, nested_code, without_warnings

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Definition(NamedTuple):
    node: FunctionNode
    class_name: str | None  # The innermost class around it, which mangles its private names.


class NoSourceError(Exception):
    """The argument says why, as a clause about the function."""


def find_definition(code: CodeType, namespace: dict[str, Any]) -> Definition:
    """A private copy of the definition of a function with this code and these globals."""
    try:
        return _find_in_cached_text(code, namespace)
    except NoSourceError:
        linecache.checkcache(code.co_filename)  # The module may have been edited and reloaded.
        return _find_in_cached_text(code, namespace)


def compile_quietly(module: ast.Module, file: str, flags: int) -> CodeType:
    with without_warnings():  # The user saw them on import.
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(module, file, "exec", flags=flags, dont_inherit=True)


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _find_in_cached_text(code: CodeType, namespace: dict[str, Any]) -> Definition:
    text = "".join(linecache.getlines(code.co_filename, namespace))
    if not text:
        raise NoSourceError("Python has no source for it")
    try:
        for index, statement in enumerate(_parse(text).body):
            spans_it = _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0)
            if spans_it and _compiles_to(code, namespace, text, index):
                found = _pick(list(_definitions(statement, code, None)), code)
                if found:
                    return Definition(_copy(found.node), found.class_name)
    except SyntaxError:
        pass
    raise NoSourceError("its source has changed since it was imported")


def _compiles_to(code: CodeType, namespace: dict[str, Any], text: str, index: int) -> bool:
    # pytest leaves its rewriter in the modules whose asserts it has rewritten.
    rewriter = namespace.get("@pytest_ar")
    # A module is compiled whole, and a notebook cell by the statement. The bytecode differs.
    compilations = (_compiled(text, part, future_flags(code), rewriter) for part in (None, index))
    return any(is_among(code, by_line.get(code.co_firstlineno, ())) for by_line in compilations)


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    with without_warnings():
        return ast.parse(text)


@functools.lru_cache(maxsize=32)
def _compiled(text: str, part: int | None, flags: int, rewriter: Any) -> dict[int, list[CodeType]]:
    """The code objects of the text, or of one top-level statement of it, by first line."""
    module = _parse(text)
    if part is not None:
        module = ast.Module([module.body[part]], [])
    if rewriter:
        module = _copy(module)
        rewriter.rewrite_asserts(module, text.encode())
    by_line: dict[int, list[CodeType]] = {}
    for code in nested_code(compile_quietly(module, "<source>", flags)):
        by_line.setdefault(code.co_firstlineno, []).append(code)
    return by_line


def _copy(node: Any) -> Any:
    """Like copy.deepcopy, at a fifth of the time and of the stack depth."""
    if isinstance(node, list):
        return list(map(_copy, node))
    if not isinstance(node, ast.AST):
        return node
    return type(node)(**dict(zip(vars(node), map(_copy, vars(node).values()))))


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _definitions(node: ast.AST, code: CodeType, class_name: str | None) -> Iterator[Definition]:
    if isinstance(node, ast.stmt | ast.expr):
        if not _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0):
            return
        is_named_so = getattr(node, "name", "<lambda>") == code.co_name
        starts_there = _first_line(node) == code.co_firstlineno
        if isinstance(node, FunctionNode) and is_named_so and starts_there:
            yield Definition(node, class_name)
    for child in ast.iter_child_nodes(node):
        inside = node.name if isinstance(node, ast.ClassDef) and child in node.body else class_name
        yield from _definitions(child, code, inside)


def _pick(candidates: list[Definition], code: CodeType) -> Definition | None:
    """Of the lambdas on one line, the innermost whose body holds all the code's instructions."""
    if len(candidates) == 1:
        return candidates[0]
    for candidate in reversed(candidates):
        start, end = _span(candidate.node.body)
        spans = body_spans(code, _span(candidate.node))
        if spans and all(start <= first and last <= end for first, last in spans):
            return candidate
    return None


def _span(node: Any) -> Span:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
