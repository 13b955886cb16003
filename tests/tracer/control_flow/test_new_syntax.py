"""What Python 3.12 and later add, converted. It is kept as text, which 3.11 need not parse."""

import sys
import textwrap

import numpy as np
import pytest

import anfgrad as ag
from anfgrad.tracer.control_flow.conversion import convert
from tests.support.control_flow import agrees, load

PROGRAMS = {
    "type parameters": (12, """
        class Box[T: (int, float)]:
            def scaled[U, *Ts, **P](self, x: U) -> U:
                if x > 0:
                    return x * len(T.__name__ + U.__name__ + Ts.__name__)
                return -x

        def f[T](x: T) -> T:
            if x > 1:
                def inner[V](y: V) -> T:
                    return y + len(V.__name__) if y > 2 else y * len(T.__name__)
                x = inner(x)
            return Box().scaled(x)
    """),
    "type aliases": (12, """
        def f(x):
            size = 2
            type Lazy[T] = size * 3 if size > 1 and T else missing
            class Holder:
                unit = 5
                type Inner = unit + size if unit < size < 9 or unit else 0
            size = 4
            if x > 0:
                type Pair = tuple[int, int]
                x = x * len(Pair.__value__.__args__)
            return x + Lazy.__value__ + Holder.Inner.__value__
    """),
    "nested f-strings": (12, """
        def f(x):
            widths = {"a": 7}
            return x * len(f"{f"{widths["a"]}":>{widths["a"] + 1}}") if x > 0 else x
    """),
    "defaults of type parameters": (13, """
        def f[T = int, *Ts = *tuple[int]](x):
            class Local[U = float]:
                def value[V = U](self):
                    return V.__default__.__default__(1.5)
            while x < 4:
                x = x + T.__default__(2.5) + Local().value()
            return x
    """),
    "snapshots of locals": (13, """
        def settings(scale):
            first = locals()
            if scale:
                scale = 5
            exec("scale = 7")
            return first["scale"] + locals()["scale"]

        def f(x):
            return x * settings(2) if x > 0 else x
    """),
    "indented docstrings": (13, '''
        def f(x):
            """First.

                Second.
            """
            def inner():
                """One.
                Two."""
            return x * len(inner.__doc__) if x > 0 else x + len(f.__doc__)
    '''),
    "template strings": (14, """
        def weighted(template):
            return sum(
                part.value * len(part.expression + part.format_spec + (part.conversion or ""))
                for part in template.interpolations
            )

        def f(x):
            width = 12
            if x > 1:
                x = weighted(t"{x + 1!r:>{width}} and {x=}")
            return weighted(t"{x if x > 0 else -x}" t"{0 < x < 2 and x}")
    """),
    "lazy annotations": (14, """
        import annotationlib, dataclasses

        def f(x):
            def inner(y: later, z: nowhere = 1):
                return y * 2 if y > 0 else y

            @dataclasses.dataclass
            class Config:
                scale: later = 3
                if inner:
                    shift: nowhere = 4

            later = 5
            if x > 1:
                y: nowhere = inner(x)
                x = y + Config().scale + Config(shift=6).shift
            found = annotationlib.get_annotations(inner, format=annotationlib.Format.FORWARDREF)
            return x + found["y"]
    """),
    "annotations as text": (14, """
        import annotationlib

        def f(x):
            def inner(y: a.b[c] | None, *rest: *Ts) -> d(e): ...
            class Local:
                field: a.b[c + 1]
            texts = [annotationlib.get_annotations(each, format=4) for each in (inner, Local)]
            return x * len(str(texts)) if x > 0 else x
    """),
    "except without brackets": (14, """
        def f(x):
            try:
                {}["missing"]
            except IndexError, KeyError:
                if x > 0:
                    return 2 * x
            try:
                raise ExceptionGroup("", [KeyError()])
            except* IndexError, KeyError:
                if x < -1:
                    x = x * x
            return x
    """),
    "placeholders": (14, """
        import functools

        def gated(x, scale):
            return x * scale if x > 0 else -x

        class Layer:
            call = functools.partial(lambda scale, self, x: gated(x, scale), 2)

        tripled = functools.partial(gated, functools.Placeholder, 3)

        def f(x):
            return tripled(x) + Layer().call(x)
    """),
    "folded slices and generators": (14, """
        def f(x):
            items = [x, 2 * x, 3 * x]
            if all(n > 0 for n in (1, 2)) and x > 0:
                return tuple(y + 1 for y in items[1:])[0]
            return sum(map(lambda a, b: a * b, items[:2], items[::2], strict=True))
    """),
}  # fmt: skip


def needs(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


@pytest.mark.parametrize(
    "source",
    [pytest.param(text, id=name, marks=needs(minor)) for name, (minor, text) in PROGRAMS.items()],
)
def test_it_means_the_same_on_concrete_and_traced_values(source, tmp_path):
    f, inputs = load(tmp_path / "program.py", textwrap.dedent(source))["f"], (-2.0, 0.5, 1.5, 3.0)
    assert [convert(f)(x) for x in inputs] == [f(x) for x in inputs]
    agrees(f, *inputs)


@needs(14)
def test_a_setting_in_a_template_or_behind_a_placeholder_is_checked(tmp_path):
    source = """
        import functools

        first, second = {"scale": 2.0}, {"scale": 3.0}
        scaled = functools.partial(lambda x, of: x * of["scale"], functools.Placeholder, second)

        def f(x):
            return scaled(x) * t"{first}".values[0]["scale"]
    """
    module = load(tmp_path / "program.py", textwrap.dedent(source))
    step = ag.compile(module["f"])
    results = [step(1.0)]
    for name in ("first", "second"):
        module[name]["scale"] *= 10
        results.append(step(1.0))
    np.testing.assert_array_equal(results, [6, 60, 600])


@needs(14)
def test_an_annotation_need_not_be_defined(tmp_path):
    source = """
        import anfgrad as ag

        @ag.cell
        def layer(x: Array) -> Array:
            return x**3 if x > 0 else -x

        @ag.compile(static_argnames="scale")
        def step(x: Array, scale: Scale) -> Array:
            def loss(x: Array) -> Array:
                return scale * ag.recompute(layer)(x)

            return ag.grad(loss)(x)
    """
    step = load(tmp_path / "program.py", textwrap.dedent(source))["step"]
    assert (step(2.0, 5), step(-2.0, 5)) == (60, -5)
    assert "step" in str(step.explain(2.0, 5))
