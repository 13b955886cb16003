"""The facts about CPython that the tracer leans on. A new Python may fail here first."""

import collections
import dataclasses
import functools
import itertools
import signal
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from anfgrad.tracer import python_compat as compat


def same(first, second):
    return list(map(id, first)) == list(map(id, second))


def test_a_signal_handler_is_swapped_and_only_on_the_main_thread():
    received, before = [], signal.getsignal(signal.SIGINT)
    previous = compat.set_signal_handler(signal.SIGINT, lambda number, _: received.append(number))
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        compat.set_signal_handler(signal.SIGINT, previous)
    assert (received, signal.getsignal(signal.SIGINT)) == ([signal.SIGINT], before)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError):
        pool.submit(compat.set_signal_handler, signal.SIGINT, previous).result()


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@pytest.mark.parametrize(
    "make, change",
    [
        (lambda: {"a": 1, "b": 2}, lambda d: d.update(a=3)),
        (lambda: {"a": 1, "b": 2}, lambda d: d.update(c=d.pop("b"))),
        (lambda: {"a": 1, "b": 1}, lambda d: d.update(a=d.pop("a"))),
        (lambda: {0: "a"}, lambda d: d.update({1: d.pop(0)})),
        (lambda: collections.OrderedDict(a=1, b=1), lambda d: d.move_to_end("a")),
        (lambda: [1, 2], list.reverse),
        (lambda: [1, 2], list.pop),
        (lambda: Slotted(1), lambda s: setattr(s, "value", 2)),
    ],
)
def test_the_contents_of_containers_differ_after_a_change_and_only_then(make, change):
    container = make()
    dicts = [container] if isinstance(container, dict) else []
    before = compat.contents_of_all([container], dicts)
    assert same(compat.contents_of_all([container], dicts), before)
    change(container)
    assert not same(compat.contents_of_all([container], dicts), before)


@pytest.mark.parametrize(
    "hold", [types.CellType, property, lambda f: map(f, []), lambda f: (f for f in iter([f]))]
)
def test_referents_reach_into_objects_written_in_c(hold):
    held, found = (lambda: None), []
    pending = [hold(held)]
    for _ in range(3):
        pending = [part for value in pending for part in compat.referents(value)]
        found += pending
        pending = [part for part in pending if isinstance(part, list | collections.abc.Iterator)]
    assert any(part is held for part in found)


def test_a_proxy_and_a_view_give_away_their_dict():
    items = {"a": 1}
    assert compat.mapping_behind(types.MappingProxyType(items)) is items
    assert same(compat.referents(items.values()), [items])


def test_a_memo_is_a_dict_among_the_referents():
    memoised = functools.cache(lambda n: [n])
    result = memoised(3)
    assert isinstance(memoised, compat.MEMOISED)
    dicts = [part for part in compat.referents(memoised) if type(part) is dict]
    assert any(value is result for memo in dicts for value in memo.values())


def cycle_on_its_second_round():
    iterator = itertools.cycle([0, 0, 0])
    for _ in range(4):
        next(iterator)
    return iterator


def two_steps():
    yield 0
    yield 0


@pytest.mark.parametrize(
    "make",
    [
        two_steps,
        itertools.count,
        lambda: iter([0, 0]),
        lambda: iter(range(3)),
        lambda: itertools.repeat(0, 3),
        lambda: itertools.islice(itertools.repeat(0), 3),
        lambda: itertools.tee([0, 0, 0])[0],
        cycle_on_its_second_round,
    ],
)
def test_a_position_changes_with_each_item_and_only_then(make):
    iterator, positions = make(), set()
    for _ in range(2):
        positions |= {compat.position_of(iterator), compat.position_of(iterator)}
        next(iterator)
    assert len(positions | {compat.position_of(iterator)}) == 3


def test_any_object_can_be_a_constant():
    function, items = (lambda: "<items>".copy()), [1, 2]
    function.__code__ = compat.with_constants(
        function.__code__, lambda constant: items if constant == "<items>" else constant
    )
    assert function() == items


def test_code_is_compared_by_what_it_does_and_not_by_its_file():
    def code(text, file):
        return list(compat.nested_code(compile(text, file, "exec")))[1]

    own = code("def f(x): return x + 1", "a.py")
    assert compat.is_among(own, [code("def f(x): return x + 1", "b.py")])
    others = ["def f(x): return x + 1.0", "def f(x): return x - 1", "\ndef f(x): return x + 1"]
    assert not compat.is_among(own, [code(text, "a.py") for text in others])


def test_the_spans_of_a_lambda_lie_within_its_body():
    text = "lambda x: x + 1"
    spans = compat.body_spans(eval(text).__code__, ((1, 0), (1, len(text))))
    assert (min(spans)[0], max(end for _, end in spans)) == ((1, 10), (1, len(text)))


def test_a_raise_statement_is_told_from_other_failures():
    def fail(on_purpose):
        if on_purpose:
            raise ZeroDivisionError
        return 1 / 0

    for on_purpose in (True, False):
        with pytest.raises(ZeroDivisionError) as caught:
            fail(on_purpose)
        assert compat.is_at_raise(caught.tb.tb_next) is on_purpose


READ = WRITTEN = None


def test_bytecode_says_what_a_function_reads_and_writes():
    closed = 0

    def function(table):
        global WRITTEN
        nonlocal closed
        WRITTEN = closed = READ.field + READ.method() + READ.both
        READ.both = table["key"] = lambda: len(table)

    names = compat.names_of(function.__code__)
    assert names.outer == {"READ", "WRITTEN", "closed", "len"}
    assert names.rebound == {"WRITTEN", "closed"}
    assert names.attributes == {"field", "method"}
    assert (names.strings, names.stores_items) == (("key",), True)
    assert not compat.names_of((lambda table: table["key"]).__code__).stores_items
    assert compat.mentioned_names(function.__code__) >= {"READ", "field", "both", "key", "len"}


def test_warnings_are_silenced_within_the_block_alone():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        with compat.without_warnings():
            warnings.warn("inside", stacklevel=1)
        warnings.warn("outside", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["outside"]
