"""Lengths that vary between calls: JAX's symbolic dimensions, and their values in a bucket.

JAX answers `n == 3` with False and `bool(n)` with True, whatever `n` may be. That is safe in its
own code, but it would take a user down the wrong branch. So a `Length` notes each such answer, for
every call to check. This leans on how JAX's class is built, as `tests/ir/test_lengths.py` checks.
"""

import contextlib
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from anfgrad.ir.errors import CompileError
from anfgrad.ir.jax_compat import with_weakness
from anfgrad.ir.source import here, is_users_frame
from anfgrad.ir.types import Type

Dimension: TypeAlias = Any  # An int or a `Length`.

_Expression: Any = type(export.symbolic_shape("n")[0])
# JAX's functions whose result depends on whether two lengths are equal.
_ACT_ON_EQUALITY = ("array_equal", "_resize", "cov")
_MOST_COMBINATIONS = 2**24


class UnmaskableError(CompileError):
    """The step cannot be padded, so it is compiled for the exact shapes."""

    def __init__(self, cause: str, where: str | None = None) -> None:
        super().__init__(cause, "Compile it without `pad=`.", where)


class LeakedLengthError(CompileError):
    """Exact shapes would not help, since the user's object has kept the symbol."""


class Range(NamedTuple):
    least: int
    most: int | None  # None for no limit.


class Lengths(export.SymbolicScope):
    """A symbol for each axis that varies, and what has been assumed of them."""

    # Those that a function is being traced with. On the class, it outlasts the module at exit.
    current: ClassVar[ContextVar["Lengths | None"]] = ContextVar("lengths", default=None)

    def __init__(self, ranges: Sequence[Range]) -> None:
        named = [(f"n{i}", own) for i, own in enumerate(ranges)]
        constraints = [f"{name} >= {least}" for name, (least, _) in named]
        super().__init__(constraints + [f"{name} <= {most}" for name, (_, most) in named if most])
        self.dimensions = [
            least if least == most else _own(export.symbolic_shape(name, scope=self)[0])
            for name, (least, most) in named
        ]
        self.nonzero: dict[str, str | None] = {}  # Each expression, with the line that tested it.

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = self.current.set(self)
        try:
            yield
        finally:
            self.current.reset(token)

    def check(self, lengths: Sequence[int]) -> None:
        for text, line in list(self.nonzero.items()):
            if _evaluate(text, lengths) == 0:
                raise UnmaskableError(
                    "Python branches on a length that varies, or looks it up.", line
                )


class _KnownAsItsBase(type):
    """JAX finds a dimension's dtype and weakness in tables of exact classes."""

    def __hash__(cls) -> int:
        return hash(_Expression)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _Expression


class Length(_Expression, metaclass=_KnownAsItsBase):
    __slots__ = ()

    def __eq__(self, other: Any) -> Any:
        return jnp.asarray(self) == other if _is_array(other) else self._equals(other, _caller())

    def __ne__(self, other: Any) -> Any:
        if _is_array(other):
            return jnp.asarray(self) != other
        return not self._equals(other, _caller())

    def __bool__(self) -> bool:
        return not self._equals(0, _caller())

    def __hash__(self) -> int:
        # Tables of weak references hash it too, at any time, so this must not raise.
        if self.scope.current.get() is self.scope and is_users_frame(_caller()):
            self.scope.nonzero.setdefault("0", here())  # As a key, it fails every call's check.
        return super().__hash__()  # type: ignore[no-any-return]

    def __format__(self, spec: str) -> str:
        if is_users_frame(_caller()):
            raise UnmaskableError("Python uses a length that varies as text.", here())
        return str(self)

    def __deepcopy__(self, memo: object) -> "Length":
        return self

    def _equals(self, other: Any, caller: FrameType) -> bool:
        if self is other:
            return True
        other = other.item() if isinstance(other, np.ndarray | np.generic) else other
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        is_related = isinstance(other, _Expression) and other.scope is self.scope
        if not (is_related or isinstance(other, int)):
            return False
        if not is_symbolic(difference := self - other):
            return bool(difference == 0)
        if not _allows_for_symbols(caller):
            self.scope.nonzero.setdefault(str(difference), here())
        return False


def _allows_for_symbols(caller: FrameType) -> bool:
    """Whether the code is right for any length, even if two that are equal compare unequal."""
    module = caller.f_globals.get("__name__", "")
    if module.startswith("anfgrad."):
        return not module.startswith("anfgrad.tracer.")
    names = (frame.f_code.co_qualname for frame, _ in itertools.islice(walk_stack(caller), 2))
    return module.startswith("jax.") and not any(x.startswith(_ACT_ON_EQUALITY) for x in names)


def _caller() -> FrameType:
    return sys._getframe(2)


def _is_array(other: object) -> bool:
    is_numpy_s = isinstance(other, np.ndarray) and other.ndim > 0
    return is_numpy_s or isinstance(other, jax.Array | jax.core.Tracer)


def _own(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_own, value))
    if isinstance(value, _Expression):
        value.__class__ = Length
    return value


def _giving_lengths(name: str) -> Callable[..., Any]:
    method = getattr(_Expression, name)
    return lambda *operands: _own(method(*operands))


def _arithmetic(name: str, is_reflected: bool) -> Callable[..., Any]:
    method = _giving_lengths(f"__{'r' * is_reflected}{name}__")

    def apply(self: Length, other: Any) -> Any:
        is_whole = type(other) is int or is_symbolic(other)
        is_inverse = name == "pow" and type(other) is int and other < 0 and not is_reflected
        if type(other) is float or (is_whole and name == "truediv") or is_inverse:
            return as_in_python(
                getattr(operator, name), *(self, other)[:: -1 if is_reflected else 1]
            )
        return method(self, other)

    return apply


def _comparison(name: str) -> Callable[..., Any]:
    method, compare = getattr(_Expression, f"__{name}__"), getattr(operator, name)
    return lambda n, other: compare(jnp.asarray(n), other) if _is_array(other) else method(n, other)


def as_in_python(operation: Callable[..., jax.Array], *operands: Any) -> jax.Array:
    """A weak float, computed in 64 bits. In 32, `0.6 * 25` would be more than 15."""
    dtype = jnp.result_type(float)
    with jax.enable_x64(True):
        result = operation(*(jnp.asarray(x).astype(np.float64) for x in operands)).astype(dtype)
    return with_weakness(result, True)


for _name in ("__neg__", "__divmod__", "__rdivmod__", "max", "rmax", "min", "rmin"):
    setattr(Length, _name, _giving_lengths(_name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Length, f"__{_name}__", _arithmetic(_name, False))
    setattr(Length, f"__r{_name}__", _arithmetic(_name, True))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Length, f"__{_name}__", _comparison(_name))


def has_symbolic_lengths() -> bool:
    return Lengths.current.get() is not None


def is_symbolic(dimension: object) -> bool:
    return isinstance(dimension, _Expression)


def symbolic_axes(shape: Sequence[Dimension]) -> list[int]:
    return [axis for axis, dimension in enumerate(shape) if is_symbolic(dimension)]


def value_of(dimension: Dimension, lengths: Sequence[Any]) -> Any:
    """For these values of the symbols, which may be traced."""
    return _evaluate(str(dimension), lengths) if is_symbolic(dimension) else dimension


class Bucket:
    """A range of each length, all of which one program serves."""

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self.ranges = tuple(ranges)
        self._bounds: dict[str, tuple[int, int]] = {}

    def bounds(self, dimension: Dimension) -> tuple[int, int]:
        """The least and the most that it can be."""
        if not is_symbolic(dimension):
            return dimension, dimension
        if (text := str(dimension)) not in self._bounds:
            values = _evaluate(text, np.ix_(*self._candidates(text)))
            self._bounds[text] = int(values.min()), int(values.max())
        return self._bounds[text]

    def size(self, dimension: Dimension) -> int:
        return self.bounds(dimension)[1]

    def shape(self, dimensions: Sequence[Dimension]) -> tuple[int, ...]:
        return tuple(map(self.size, dimensions))

    def type(self, type: Type) -> Type:
        return type.update(shape=self.shape(type.shape)) if symbolic_axes(type.shape) else type

    def _candidates(self, text: str) -> list[Sequence[int]]:
        """Sums and products only grow. Anything else is tried at every length."""
        grows, names = "-" not in text and "(" not in text, _code(text).co_names
        each: list[Sequence[int]] = [
            range(least, most + 1) if f"n{i}" in names and not grows else (least, most)
            for i, (least, most) in enumerate(self.ranges)
        ]
        if math.prod(map(len, each)) > _MOST_COMBINATIONS:
            raise UnmaskableError(f"the largest value of the length {text} is not known.")
        return each


def _evaluate(text: str, lengths: Sequence[Any]) -> Any:
    numpy = np if all(isinstance(x, int | np.ndarray | np.integer) for x in lengths) else jnp
    names: Mapping[str, Any] = {
        "floordiv": operator.floordiv,
        "mod": operator.mod,
        "max": numpy.maximum,
        "min": numpy.minimum,
        **{f"n{i}": length for i, length in enumerate(lengths)},
    }
    return eval(_code(text), {}, names)


@functools.lru_cache(maxsize=1024)
def _code(text: str) -> CodeType:
    """JAX prints a dimension as an expression, and has no public way to evaluate one."""
    return compile(text.replace("^", "**"), "<length>", "eval")
