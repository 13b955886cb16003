"""Rewrite expressions into calls of `runtime`.

A runtime function that picks a piece of the user's code returns it, and the rewritten code calls
it. So while conditions are concrete, none of our frames lies between the user's.
"""

import ast
import dataclasses
import itertools
from typing import Any

from anfgrad.tracer.control_flow import syntax
from anfgrad.tracer.control_flow.site import Site
from anfgrad.tracer.control_flow.syntax import call, load, located, thunk

RUNTIME = "<anfgrad runtime>"
_LEFT, _RIGHT = "<left>", "<right>"
_call_numbers = itertools.count()  # Ties the report of an argument to that of its callee.


@dataclasses.dataclass(frozen=True)
class Scope:
    class_name: str | None = None
    self_name: str | None = None  # What a bare super() refers to.
    movable: bool = True  # Its code may move into nested functions.
    checked: frozenset[str] = frozenset()  # Names that a traced condition may leave unusable.
    variables: frozenset[str] = frozenset()
    global_names: frozenset[str] = frozenset()
    nonlocal_names: frozenset[str] = frozenset()
    outlive_return: frozenset[str] = frozenset()


class ExpressionRewriter(ast.NodeTransformer):
    def __init__(
        self, file: str, scope: Scope, outer_names: frozenset[str], parameters: frozenset[str]
    ) -> None:
        self.file, self.scope = file, scope
        self.outer_names = outer_names  # The function's globals and closure variables.
        self.parameters = parameters  # Its own, and those of the functions within it.
        self.sites: dict[
            str, Site
        ] = {}  # By the string constant that stands for each in the syntax.
        self._assigned: set[str] = set()  # The targets of the assignment being rewritten.

    def runtime(self, name: str, *arguments: ast.expr) -> ast.Call:
        return call(ast.Attribute(ast.Constant(RUNTIME), name, ast.Load()), *arguments)

    def site(self, at: ast.stmt | ast.expr, assigned: frozenset[str] = frozenset()) -> ast.expr:
        def stored(names: frozenset[str]) -> tuple[str, ...]:
            return tuple(sorted(map(self.stored_name, names)))

        key = f"<anfgrad site {len(self.sites)}>"
        outliving = assigned & self.scope.outlive_return
        self.sites[key] = Site(f"{self.file}:{at.lineno}", stored(assigned), stored(outliving))
        return ast.Constant(key)

    def condition(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth matters. It gives a bool, maybe traced."""
        if isinstance(node, ast.BoolOp) and self._can_defer(node.values[1:]):
            return self._short_circuit(node, node.op, [self.condition(v) for v in node.values])
        return located(self.runtime("truth", self.visit(node)), node)

    def _can_defer(self, nodes: list[ast.expr]) -> bool:
        return self.scope.movable and syntax.can_defer(nodes)

    def _short_circuit(self, at: ast.expr, op: ast.boolop, operands: list[ast.expr]) -> ast.expr:
        name = "both" if isinstance(op, ast.And) else "either"
        result = operands[-1]
        for operand in reversed(operands[:-1]):
            result = call(self.runtime(name, self.site(at), operand, thunk(result)))
        return located(result, at)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_defer(node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node, node.op, [self.visit(value) for value in node.values])

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_defer([node.body, node.orelse]):
            return self.generic_visit(node)
        sides = thunk(self.visit(node.body)), thunk(self.visit(node.orelse))
        chosen = self.runtime("choose", self.site(node), self.condition(node.test), *sides)
        return located(call(chosen), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return located(self.runtime("negation", self.condition(node.operand)), node)
        node.operand = self._through("number", node.operand)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self._assigned = syntax.bound_names([node])
        self.generic_visit(node)
        self._assigned = set()
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.Add | ast.Sub | ast.Mult):
            names = {side.id for side in (node.left, node.right) if isinstance(side, ast.Name)}
            node.left, node.right = self._through("number", node.left), self.visit(node.right)
            if not isinstance(node.op, ast.Mult) or names.isdisjoint(self._assigned):
                return node
            factor = self.runtime("factor", self.site(node), load(_LEFT), load(_RIGHT))
            product = ast.BinOp(load(_LEFT), node.op, factor)
            return located(_applied(product, node.left, node.right), node)
        self.generic_visit(node)
        if isinstance(node.op, ast.BitAnd | ast.BitOr | ast.BitXor):
            operation = self._like_operands(ast.BinOp(load(_LEFT), node.op, load(_RIGHT)))
            return located(_applied(operation, node.left, node.right), node)
        if isinstance(node.op, ast.LShift):
            return located(self.runtime("shifted", self.site(node), node.left, node.right), node)
        if isinstance(node.op, ast.Pow) and not isinstance(node.right, ast.Constant):
            return located(self.runtime("power", self.site(node), node.left, node.right), node)
        return node

    def _through(self, hook: str, node: ast.expr) -> ast.expr:
        """Rewrite an expression, and pass its value through the runtime's function `hook`."""
        if isinstance(node, ast.Constant):
            return node
        if isinstance(node, ast.Starred):
            node.value = self._through(hook, node.value)
            return node
        return located(self.runtime(hook, self.visit(node)), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        deferred = self._can_defer(node.comparators[1:])
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot):
            return self._identity_test(node)
        self.generic_visit(node)
        if len(node.ops) > 1 and not deferred:
            return node
        # a < b < c is (lambda left, right: left < right and right < c)(a, b), and so on.
        result: ast.expr | None = None
        for index, op in reversed(list(enumerate(node.ops))):
            link = self._like_operands(ast.Compare(load(_LEFT), [op], [load(_RIGHT)]))
            body = self._short_circuit(node, ast.And(), [link, result]) if result else link
            result = _applied(body, load(_RIGHT) if index else node.left, node.comparators[index])
        return located(result or node, node)

    def _like_operands(self, operation: ast.expr) -> ast.expr:
        return self.runtime("like_operands", operation, load(_LEFT), load(_RIGHT))

    def _identity_test(self, node: ast.Compare) -> ast.AST:
        text = ast.Constant(ast.unparse(node))
        sides = self._held(node.left), self._held(node.comparators[0])
        result: ast.expr = self.runtime("identical", text, *sides)
        if isinstance(node.ops[0], ast.IsNot):
            result = ast.UnaryOp(ast.Not(), result)
        return located(result, node)

    def stored_name(self, name: str) -> str:
        return syntax.mangled(name, self.scope.class_name)

    def visit_Name(self, node: ast.Name, whole: bool = True) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        value: ast.expr = node
        if node.id in self.scope.checked:
            value = located(self.runtime("read", node), node)
        elif (name := self.stored_name(node.id)) in self.outer_names:
            report = ast.Constant(name), thunk(load(node.id)), ast.Constant(whole)
            value = located(self.runtime("outer", node, *report), node)
        if whole and node.id in self.parameters:
            return located(self.runtime("used", value), node)
        return value

    def visit_Attribute(self, node: ast.Attribute, whole: bool = True) -> ast.expr:
        key, read = self.stored_name(node.attr), isinstance(node.ctx, ast.Load)
        node.value = self._owner("with_attribute", node.value, key, read, whole)
        return node

    def visit_Subscript(self, node: ast.Subscript, whole: bool = True) -> ast.expr:
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        node.value = self._owner(
            "with_item", node.value, key, isinstance(node.ctx, ast.Load), whole
        )
        node.slice = self.visit(node.slice)
        return node

    def _owner(self, hook: str, node: ast.expr, key: Any, read: bool, whole: bool) -> ast.expr:
        """Rewrite an expression of which one part is taken, and report that part."""
        report = map(ast.Constant, (key, read, whole))
        return located(self.runtime(hook, self._held(node), *report), node)

    def _held(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression whose value is not used whole here."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return getattr(self, f"visit_{type(node).__name__}")(node, whole=False)
        return self.visit(node)

    def _argument(self, node: ast.expr, number: int) -> ast.expr:
        """Whether an argument is used whole depends on the callee, and so is decided as it runs."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return located(self.runtime("passed", self._held(node), ast.Constant(number)), node)
        return self._through("reach", node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        number = next(_call_numbers)
        match node:
            case ast.Call(func=ast.Name("super"), args=[]) if self.scope.self_name:
                node.args = [located(load(n), node) for n in ("__class__", self.scope.self_name)]
                return node
            case ast.Call(func=ast.Name("type"), args=[ast.Name() | ast.Subscript() as name]):
                checked = self.runtime("inspected", ast.Constant("type()"), self._held(name))
                node.args = [located(checked, name)]
            case ast.Call(func=ast.Name("vars"), args=[ast.Name() | ast.Attribute() as of]):
                node.args = [self._owner("with_attribute", of, "__dict__", True, True)]
            case ast.Call(func=ast.Name("print") | ast.Attribute(ast.Name(), "print")):
                node.args = [self.printed(argument, node.func) for argument in node.args]
            case _:
                node.args = [self._argument(argument, number) for argument in node.args]
        for keyword in node.keywords:
            if keyword.arg is None:
                keyword.value = self._through("reach", keyword.value)
            else:
                keyword.value = self._argument(keyword.value, number)
        if isinstance(node.func, ast.Attribute) and node.func.end_lineno != node.lineno:
            # Python reports each call of a chain that spans lines at the method's own line.
            node.lineno, node.col_offset = node.func.end_lineno or node.lineno, 0
        function = self.runtime("callee", self._held(node.func), ast.Constant(number))
        node.func = located(function, node.func)
        return node

    def printed(self, node: ast.expr, printer: ast.expr | None = None) -> ast.expr:
        """Rewrite text that is shown at run time, so that an f-string can wait for its values."""
        if not isinstance(node, ast.JoinedStr):
            return self._through("reach", node)
        pieces: list[ast.expr] = []
        for piece in node.values:
            if isinstance(piece, ast.FormattedValue):
                spec = self.visit(piece.format_spec) if piece.format_spec else ast.Constant("")
                conversion = ast.Constant(chr(piece.conversion) if piece.conversion > 0 else None)
                piece = self.runtime("field", self.visit(piece.value), conversion, spec)
            pieces.append(piece)
        text = self.runtime("text", *pieces)
        return located(self.runtime("text_for", printer, text) if printer else text, node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        node.value = self._through("formatted", node.value)
        node.format_spec = node.format_spec and self.visit(node.format_spec)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.target, node.iter = self.visit(node.target), self._through("iterated", node.iter)
        node.ifs = [self.visit(test) for test in node.ifs]
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node  # Annotations stay as they are written.


def _applied(body: ast.expr, left: ast.expr, right: ast.expr) -> ast.expr:
    """`(lambda left, right: body)(left, right)`, which evaluates each operand once."""
    return call(ast.Lambda(syntax.parameters(_LEFT, _RIGHT), body), left, right)
