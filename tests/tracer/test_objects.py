"""The parts of an object, as every walk over objects sees them."""

import collections
import contextvars
import functools
import threading
import types

import numpy as np
import pytest

from anfgrad.tracer import objects

HELD = lambda: None


def named(parts):
    return {step.format(key) for step, key, value in parts if value is HELD}


@pytest.mark.parametrize(
    "owner, name",
    [
        ({"a": HELD}, "['a']"),
        ([0, HELD], "[1]"),
        ((HELD,), "[0]"),
        (types.SimpleNamespace(field=HELD), ".field"),
        (types.MethodType(HELD, 1), ""),
        (types.MethodType(len, HELD), ""),
        (functools.partial(HELD), ""),
        (staticmethod(HELD), ""),
        (property(None, HELD), ""),
    ],
)
def test_parts(owner, name):
    assert named(objects.parts_of(owner)) == {name}


def test_hidden_parts():
    local, variable = threading.local(), contextvars.ContextVar("variable", default=0)
    local.field, _ = HELD, variable.set(HELD)
    owners = [{HELD}, np.array([HELD]), types.CellType(HELD), map(HELD, []), variable]
    assert [named(objects.hidden_parts_of(owner)) for owner in owners] == [{""}] * len(owners)
    assert named(objects.hidden_parts_of(collections.deque([HELD]))) == {"[0]"}
    assert named(objects.hidden_parts_of(local)) == {".field"}


@pytest.mark.parametrize("base", [list, tuple, dict, collections.OrderedDict])
def test_no_code_of_a_subclass_runs(base):
    class Guarded(base):
        __iter__ = __getitem__ = items = keys = values = None

    Guarded.__getattribute__ = lambda self, name: type(self) if name == "__class__" else 1 / 0
    if issubclass(base, dict):
        base.__setitem__(owner := Guarded(), 0, HELD)
    else:
        owner = Guarded([HELD])
    assert named(objects.parts_of(owner)) == {"[0]"}
