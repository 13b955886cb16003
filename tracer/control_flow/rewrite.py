"""Rewrite a function's statements so that `runtime` decides how each condition runs.

Each branch, loop test and loop body becomes a *block*: a nested function that shares the function's
variables through `nonlocal`. A block returns None when it runs to its end, and a `Jump` for a
return, break or continue. The statements after one that may jump are a block too, since they have
to be staged if the jump turns out to be traced.

    if x > 0:           def then(): return RETURN(x)
        return x        def otherwise(): nonlocal y; y = -x; return RETURN(y)
    y = -x              return result(branch(site, truth(x > 0), then, otherwise)())
    return y
"""

import ast
import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Iterator
from typing import Any

from anfgrad.tracer.control_flow import syntax
from anfgrad.tracer.control_flow.rewrite_expressions import ExpressionRewriter, Scope
from anfgrad.tracer.control_flow.syntax import assign, call, load, located, thunk

BLOCK_PREFIX = "<block "
_JUMP, _ITEM = "<jump>", "<item>"
_FLOW = (ast.If, ast.For, ast.While)
_TRACER_ERRORS = {"ConcretizationTypeError", "TracerBoolConversionError"}
# The rest of a block moves into the `else` of an early exit, which gives the smallest program. With
# more exits than this they are staged one after another, to stay within Python's recursion limit.
_MOST_NESTED_EXITS = 4


class Exit(enum.Enum):
    """What a return, break or continue becomes in the statements being rewritten."""

    FUNCTION = enum.auto()  # They are the function's own body: return its result.
    BLOCK = enum.auto()  # They are in a block: return a Jump.
    CONCRETE = enum.auto()  # As BLOCK, in a part of a `try` where the Jump must not be traced.
    NATIVE = enum.auto()  # They cannot move into a block, so their jumps stay Python's.


class Rewriter(ExpressionRewriter):
    def __init__(
        self,
        file: str,
        class_name: str | None,
        outer_names: frozenset[str],
        parameters: frozenset[str],
    ) -> None:
        super().__init__(file, Scope(class_name), outer_names, parameters)
        self._block_numbers = itertools.count()

    @contextlib.contextmanager
    def _inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        yield
        self.scope = outer

    def rewrite_body(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        body = node.body
        global_names = syntax.declared(body, ast.Global)
        nonlocal_names = syntax.declared(body, ast.Nonlocal)
        rebound = syntax.bound_names(body) & (global_names | nonlocal_names)
        variables = syntax.bound_names(body) - rebound
        has_flow = any(isinstance(part, _FLOW) for part in syntax.own_nodes(body))
        scope = Scope(
            self.scope.class_name,
            self._self_name(node),
            movable=not syntax.inspects_frame(body),
            checked=self.scope.checked | (variables if has_flow else set()),
            variables=frozenset(variables),
            global_names=frozenset(global_names),
            nonlocal_names=frozenset(nonlocal_names),
            outlive_return=frozenset(syntax.read_after_return(body)),
        )
        docstring = body[:1] if ast.get_docstring(node, clean=False) is not None else []
        native = not (has_flow and scope.movable) or syntax.suspends(body)
        with self._inside(scope):
            head = self._declarations(global_names, nonlocal_names)
            # A bare annotation keeps a variable local when only blocks assign it.
            head += [
                ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1)
                for name in sorted(variables)
            ]
            head += [
                ast.Expr(self.runtime("may_rebind", ast.Constant(stored), thunk(load(name))))
                for name in sorted(rebound)
                if (stored := self.stored_name(name)) in self.outer_names
            ]
            rest = self._statements(
                body[len(docstring) :], Exit.NATIVE if native else Exit.FUNCTION
            )
        node.body = docstring + [located(statement, body[0]) for statement in head] + rest

    def _self_name(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> str | None:
        positional = node.args.posonlyargs + node.args.args
        return positional[0].arg if positional and self.scope.class_name else None

    def _declarations(self, global_names: set[str], nonlocal_names: set[str]) -> list[ast.stmt]:
        groups = (ast.Global, global_names), (ast.Nonlocal, nonlocal_names)
        return [kind(sorted(names)) for kind, names in groups if names]

    def _statements(self, body: list[ast.stmt], exit: Exit) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for index, statement in enumerate(body):
            leaves = syntax.jumps_out(statement)
            if exit is Exit.NATIVE or not leaves:
                pinned = leaves or not self.scope.movable or syntax.suspends([statement])
                if isinstance(statement, _FLOW) and not pinned:
                    result += self._flow(statement)
                else:
                    result += self._in_place(statement, Exit.NATIVE)
            elif isinstance(statement, syntax.JUMPS):
                return [*result, self._jump(statement, exit)]
            else:
                return result + self._exits(body[index:], exit)
        return result

    def _jump(self, node: ast.stmt, exit: Exit) -> ast.stmt:
        if not isinstance(node, ast.Return):
            jump = self.runtime("breaking" if isinstance(node, ast.Break) else "continuing")
            return located(ast.Return(jump), node)
        value = self.visit(node.value) if node.value else ast.Constant(None)
        if exit is not Exit.FUNCTION:
            value = self.runtime("returning", value)
        return located(ast.Return(value), node)

    def _exits(self, body: list[ast.stmt], exit: Exit) -> list[ast.stmt]:
        """Rewrite statements of which the first may or may not jump."""
        first, rest = body[0], body[1:]
        ends = [index + 1 for index, part in enumerate(rest) if syntax.jumps_out(part)]
        if len(ends) > _MOST_NESTED_EXITS:
            runs = [rest[start:end] for start, end in zip([0, *ends], [*ends, len(rest)])]
        elif isinstance(first, ast.If) and syntax.always_jumps(first.body):
            first.orelse, runs = first.orelse + rest, []
        else:
            runs = [rest]

        if isinstance(first, _FLOW):
            result = self._flow(first)
        else:
            names = syntax.bound_names([first])
            block = self._define(first, names, self._in_place(first, Exit.BLOCK))
            result = [block, located(assign(_JUMP, call(load(block.name))), first)]
        for run in filter(None, runs):
            site, block = self._site_of(run[0], run), self._block(run)
            proceed = self.runtime("proceed", site, load(_JUMP), load(block.name))
            result += [block, located(assign(_JUMP, call(proceed)), _header(run[0]))]

        jump: ast.expr = load(_JUMP)
        if exit is not Exit.BLOCK:
            jump = self.runtime("result" if exit is Exit.FUNCTION else "concrete_jump", jump)
        return [*result, located(ast.If(load(_JUMP), [ast.Return(jump)], []), _header(first))]

    def _site_of(self, at: ast.stmt, parts: list[Any]) -> ast.expr:
        return self.site(at, self.scope.variables & syntax.bound_names(parts))

    def _flow(self, node: ast.If | ast.For | ast.While) -> list[ast.stmt]:
        """Statements that run an `if` or a loop, and leave its Jump in a variable."""
        site, header = self._site_of(node, [node]), _header(node)
        if isinstance(node, ast.If):
            site = self._site_of(node, node.body + node.orelse)
            name, arguments = "branch", [self.condition(node.test)]
            blocks = [self._block(node.body)]
        elif isinstance(node, ast.While) and _is_true(node.test) and not node.orelse:
            name, arguments, blocks = "endless_loop", [], [self._block(node.body)]
        elif isinstance(node, ast.While):
            name, arguments = "while_loop", []
            names = syntax.bound_names([node.test])
            test = self._define(header, names, [ast.Return(self.condition(node.test))])
            blocks = [test, self._block(node.body)]
        else:
            name, arguments = "for_loop", []
            names = syntax.bound_names([node.iter])
            items = self._define(header, names, [ast.Return(self.visit(node.iter))])
            unpack = located(ast.Assign([node.target], load(_ITEM)), node.target)
            blocks = [items, self._block([unpack, *node.body], _ITEM)]
        if node.orelse:
            blocks.append(self._block(node.orelse))
        run = self.runtime(name, site, *arguments, *(load(block.name) for block in blocks))
        return [*blocks, located(assign(_JUMP, call(run) if name == "branch" else run), header)]

    def _block(self, body: list[ast.stmt], *parameters: str) -> ast.FunctionDef:
        at, names = _header(body[0]), syntax.bound_names(body)
        return self._define(at, names, self._statements(body, Exit.BLOCK), *parameters)

    def _define(
        self, at: ast.AST, names: set[str], body: list[ast.stmt], *parameters: str
    ) -> ast.FunctionDef:
        global_names = set(self.scope.global_names)
        head = self._declarations(global_names, names - global_names)
        name = f"{BLOCK_PREFIX}{next(self._block_numbers)}>"
        return located(syntax.define(name, syntax.parameters(*parameters), head + body), at)

    def _in_place(self, node: Any, exit: Exit) -> list[ast.stmt]:
        """Rewrite the parts of a statement that keeps its own shape."""
        if not isinstance(node, (*_FLOW, ast.AsyncFor, *_WITH, *_TRY, ast.Match)):
            result = self.visit(node)
            return result if isinstance(result, list) else [result]
        exits = dict.fromkeys(("body", "orelse", "finalbody"), exit)
        if isinstance(node, _TRY) and exit is not Exit.NATIVE:
            # Python must know now whether the jump happens: it skips the `else`, and one from
            # `finally` discards an exception.
            exits["finalbody"] = Exit.CONCRETE
            exits["body"] = Exit.CONCRETE if node.orelse else exit
        for field, value in ast.iter_fields(node):
            if field in exits:
                setattr(node, field, self._statements(value, exits[field]))
            elif isinstance(value, ast.expr):
                setattr(node, field, self.visit(value))
        check = located(ast.Expr(self.runtime("nothing_swallowed")), _header(node))
        if isinstance(node, _WITH):
            node.items = [self.visit(item) for item in node.items]
            return [node, check]
        if isinstance(node, _TRY):
            if any(_catches_tracer_errors(handler) for handler in node.handlers):
                unstaged = ast.withitem(self.runtime("unstaged"))
                node.body = [located(ast.With([unstaged], node.body), _header(node))]
            for handler in node.handlers:
                handler.type = handler.type and self.visit(handler.type)
                handler.body = [check, *self._statements(handler.body, exit)]
        if isinstance(node, ast.Match):
            if any(_tests_identity(case.pattern) for case in node.cases):
                subject = self.runtime("inspected", ast.Constant("This match"), node.subject)
                node.subject = located(subject, node.subject)
            for case in node.cases:
                case.guard = case.guard and self.visit(case.guard)
                case.body = self._statements(case.body, exit)
        return [node]

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        node.args = self.visit(node.args)
        self.rewrite_body(node)
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        movable = not syntax.inspects_frame([node.body])
        scope = dataclasses.replace(self.scope, self_name=self._self_name(node), movable=movable)
        with self._inside(scope):
            node.body = self.visit(node.body)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        # Code in a class body cannot move: a nested function would not see the class's names.
        with self._inside(Scope(node.name, movable=False, checked=self.scope.checked)):
            node.body = self._statements(node.body, Exit.NATIVE)
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.AST:
        hoisted = self.scope.global_names | self.scope.nonlocal_names
        return located(ast.Pass(), node) if hoisted.issuperset(node.names) else node

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        value = node.value and self.visit(node.value)
        if not (isinstance(node.target, ast.Name) and node.target.id in self.scope.variables):
            node.target, node.value = self.visit(node.target), value
            return node
        # A nonlocal name takes no annotation, and a function never evaluates one.
        return located(ast.Assign([node.target], value) if value else ast.Pass(), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        if not (isinstance(node.target, ast.Name) and node.target.id in self.scope.checked):
            return [node]
        name = node.target.id
        adds = ast.Constant(isinstance(node.op, ast.Add | ast.Sub))
        current = self.runtime("updated", ast.Constant(name), load(name), adds)
        if isinstance(node.op, ast.Mult):
            factor = self.runtime("factor", self.site(node), load(name), node.value)
            node.value = located(factor, node.value)
        return [located(assign(name, current), node), node]

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        bound = (a.name if a.asname else a.name.partition(".")[0] for a in node.names)
        return [node, *(self._imported(node, module) for module in bound)]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        module = "." * node.level + (node.module or "")
        return [node, self._imported(node, module, *(alias.name for alias in node.names))]

    def _imported(self, at: ast.stmt, module: str, *names: str) -> ast.stmt:
        listed = ast.Tuple([ast.Constant(name) for name in names], ast.Load())
        report = self.runtime("imported", ast.Constant(module), listed, thunk(ast.Constant(None)))
        return located(ast.Expr(report), at)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if not self._can_defer([node.msg] if node.msg else []):
            return self.generic_visit(node)
        message = thunk(
            self.printed(node.msg) if node.msg else ast.Constant(ast.unparse(node.test))
        )
        holds = self.runtime("holds", self.site(node), self.condition(node.test), message)
        shown = self.runtime("text_now", call(message)) if node.msg else None
        return located(ast.Assert(holds, shown), node)


_WITH = (ast.With, ast.AsyncWith)
_TRY = (ast.Try, ast.TryStar)


def _header(node: ast.stmt) -> ast.AST:
    """The part of a statement that a traceback should underline."""
    return getattr(node, "test", None) or getattr(node, "iter", None) or node


def _is_true(test: ast.expr) -> bool:
    return isinstance(test, ast.Constant) and bool(test.value)


def _catches_tracer_errors(handler: ast.ExceptHandler) -> bool:
    parts = ast.walk(handler.type) if handler.type else ()
    return any(getattr(n, "attr", getattr(n, "id", None)) in _TRACER_ERRORS for n in parts)


def _tests_identity(pattern: ast.pattern) -> bool:
    return any(
        isinstance(n, ast.MatchClass) or (isinstance(n, ast.MatchSingleton) and n.value is not None)
        for n in ast.walk(pattern)
    )
