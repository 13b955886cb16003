"""Find a function's syntax tree, and prove that it is the code that the function really runs."""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source(NamedTuple):
    definition: Definition
    class_name: str | None  # The innermost class around it, which mangles its private names.


class NoSourceError(Exception):
    """The argument says why, as a clause about the function."""


def find_source(function: FunctionType) -> Source:
    """A private copy of the function's definition."""
    file = function.__code__.co_filename
    try:
        return _find_in_cached_text(function)
    except NoSourceError:
        linecache.checkcache(file)  # The module may have been edited and reloaded.
        return _find_in_cached_text(function)


def compile_quietly(module: ast.Module, file: str, flags: int) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user saw these on import.
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(module, file, "exec", flags=flags, dont_inherit=True)


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _find_in_cached_text(function: FunctionType) -> Source:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text:
        raise NoSourceError("Python has no source for it")
    try:
        for index, statement in enumerate(_parse(text).body):
            spans_it = _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0)
            if spans_it and _compiles_to(function, text, index):
                found = _pick(list(_definitions(statement, code, None)), code)
                if found:
                    return Source(_copy(found.definition), found.class_name)
    except SyntaxError:
        pass
    raise NoSourceError("its source has changed since it was imported")


def _compiles_to(function: FunctionType, text: str, index: int) -> bool:
    code, namespace = function.__code__, function.__globals__
    # pytest leaves its rewriter in the modules whose asserts it has rewritten.
    rewriter = namespace.get("@pytest_ar")
    # A module is compiled whole, and a notebook cell by the statement. The bytecode differs.
    return any(
        code in _compiled(text, part, future_flags(code), rewriter).get(code.co_firstlineno, ())
        for part in (None, index)
    )


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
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


def _definitions(node: ast.AST, code: CodeType, class_name: str | None) -> Iterator[Source]:
    if isinstance(node, ast.stmt | ast.expr):
        if not _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0):
            return
        named_so = (
            isinstance(node, Definition) and getattr(node, "name", "<lambda>") == code.co_name
        )
        if isinstance(node, Definition) and named_so and _first_line(node) == code.co_firstlineno:
            yield Source(node, class_name)
    for child in ast.iter_child_nodes(node):
        inside = node.name if isinstance(node, ast.ClassDef) and child in node.body else class_name
        yield from _definitions(child, code, inside)


def _pick(candidates: list[Source], code: CodeType) -> Source | None:
    """Of the lambdas on one line, the innermost whose body holds all the code's instructions."""
    if len(candidates) == 1:
        return candidates[0]
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]

    def holds_all(body: Any) -> bool:
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(start <= first and last <= end for first, last in inner)

    for candidate in reversed(candidates):
        whole = candidate.definition
        own = ((whole.lineno, whole.col_offset), (whole.end_lineno, whole.end_col_offset))
        inner = [span for span in spans if span != own]  # 3.11 gives the return the whole lambda.
        if inner and holds_all(whole.body):
            return candidate
    return None
