"""Questions about a scope's syntax tree, and builders for the nodes that the rewrite adds."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
JUMPS = (ast.Return, ast.Break, ast.Continue)
_SUSPENSIONS = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)

Node = TypeVar("Node", bound=ast.AST)


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes under `roots`, without the bodies of nested functions and classes."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            body = node.body if isinstance(node.body, list) else [node.body]
            children = [child for child in children if child not in body]
        pending += children


def bound_names(roots: Iterable[ast.AST]) -> set[str]:
    """The names that this code binds or deletes in its own scope."""
    names: set[str | None] = set()
    comprehension_targets: set[ast.AST] = set()
    for node in own_nodes(roots):
        match node:
            case ast.comprehension(target=target):
                comprehension_targets.update(ast.walk(target))
            case ast.Name(ctx=ast.Store() | ast.Del()) if node not in comprehension_targets:
                names.add(node.id)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
                names.add(node.name)
            case ast.MatchAs() | ast.MatchStar():
                names.add(node.name)
            case ast.MatchMapping():
                names.add(node.rest)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
    return {name for name in names if name}


def declared(roots: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(roots) if isinstance(node, kind) for name in node.names}


def read_after_return(roots: Iterable[ast.AST]) -> set[str]:
    """Names that a `finally` block or a closure can still read once a `return` has run."""
    readers: list[ast.AST] = []
    for node in own_nodes(roots):
        if isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.GeneratorExp)):
            readers.append(node)
        readers += getattr(node, "finalbody", [])
    return {node.id for root in readers for node in ast.walk(root) if isinstance(node, ast.Name)}


def suspends(roots: Iterable[ast.AST]) -> bool:
    return any(
        isinstance(node, _SUSPENSIONS) or getattr(node, "is_async", False)
        for node in own_nodes(roots)
    )


def can_defer(roots: list[ast.expr]) -> bool:
    """Whether these expressions mean the same inside a lambda."""
    return not suspends(roots) and not any(isinstance(n, ast.NamedExpr) for n in own_nodes(roots))


def inspects_frame(roots: Iterable[ast.AST]) -> bool:
    """Whether the code looks up its own variables by name, as locals() and eval() do."""
    for node in own_nodes(roots):
        match node:
            case ast.Call(func=ast.Name("locals" | "vars" | "dir" | "breakpoint"), args=[]):
                return True
            case ast.Call(func=ast.Name("eval" | "exec"), args=[_]):
                return True
    return False


def jumps_out(node: ast.AST, kinds: tuple[type, ...] = JUMPS) -> bool:
    """Whether a return, break or continue in this statement can leave it."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.expr)):
        return False
    if isinstance(node, LOOPS):
        returns = any(jumps_out(part, (ast.Return,)) for part in node.body)
        return returns or any(jumps_out(part, kinds) for part in node.orelse)
    return isinstance(node, kinds) or any(jumps_out(c, kinds) for c in ast.iter_child_nodes(node))


def always_jumps(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], JUMPS)


def mangled(name: str, class_name: str | None) -> str:
    owner = (class_name or "").lstrip("_")
    return f"_{owner}{name}" if owner and name[:2] == "__" and name[-2:] != "__" else name


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def call(function: ast.expr, *arguments: ast.expr) -> ast.Call:
    return ast.Call(function, list(arguments), [])


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters(), body)


def define(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    definition: Any = ast.parse("def _(): pass").body[0]  # Its fields differ between versions.
    definition.name, definition.args, definition.body = name, arguments, body
    for attribute in definition._attributes:
        delattr(definition, attribute)
    return definition


def located(new: Node, old: ast.AST) -> Node:
    """Give the new nodes the position of the user's code that they stand for."""
    pending: list[ast.AST] = [new]
    while pending:
        node: Any = pending.pop()
        if hasattr(node, "lineno"):
            continue
        if "lineno" in node._attributes:
            ast.copy_location(node, old)
            if isinstance(node, ast.Attribute):  # Python reports a method call at this node's end.
                node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
        pending += ast.iter_child_nodes(node)
    return new
