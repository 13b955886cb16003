"""Every recompilation has a reason that names what changed."""

import dataclasses
import io
import logging
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anfgrad as ag
from anfgrad.dispatch.reasons import PILED_UP
from anfgrad.ir import progress
from tests.support.api import counted, xla_compilations

X = jnp.ones(3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: jax.Array
    mode: str = dataclasses.field(metadata={"static": True})


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "anfgrad")
    return caplog


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"a": [X, X]}, {"a": [X, X[:2]]}, "`batch['a'][1]` changed from f32[3] to f32[2]"),
        (X, X.astype(int), "`batch` changed from f32[3] to i32[3]"),
        (0.5, jnp.float32(0.5), "`batch` changed from a Python number (f32[]) to f32[]"),
        ((X, "mean"), (X, "sum"), "`batch[1]` changed from 'mean' to 'sum'"),
        ({"a": X}, {"a": X, "b": X}, "`batch` gained or lost the keys ['b']"),
        ([X], [X, X], "`batch` changed from a list of 1 to a list of 2"),
        (None, X, "`batch` changed from None to f32[3]"),
        (Layer(X, "a"), Layer(X[:1], "a"), "`batch.w` changed from f32[3] to f32[1]"),
        (Layer(X, "a"), Layer(X, "b"), "a static field of `batch` changed from ('a',) to ('b',)"),
        (lambda: 1, lambda: 1, "`batch` is another function"),
        (np.ones(3, np.float32), X, "`batch` moved from the host to"),
        (ag.Parameter(X), ag.Parameter(X[:1]), "to a Parameter of f32[1]"),
    ],
)
def test_reason_names_the_argument_and_the_change(before, after, reason, log):
    step = ag.compile(lambda params, batch: params)
    step(X, before)
    step(X, before)
    assert not log.messages
    step(X, after)
    (message,) = log.messages
    assert reason in message and __file__ in message and "params" not in message


def test_reasons_outside_the_arguments(log):
    step = ag.compile(lambda x, scale=None: x)
    step(X)
    with jax.default_matmul_precision("highest"):
        step(X)
    step(X, scale=X)
    assert "jax_default_matmul_precision changed from None to 'highest'" in log.messages[0]
    assert "now with 1 positional arguments and scale" in log.messages[1]


def test_reason_for_an_nnx_module(log):
    model, step = nnx.Dropout(0.5), ag.compile(lambda model, x: x)
    step(model, X)
    model.eval()
    step(model, X)
    assert "an attribute or the structure of `model` changed" in log.text


def test_the_nearest_earlier_call_is_compared(log):
    step = ag.compile(lambda x, mode: x)
    for args in [(X, "train"), (X[:2], "eval"), (X[:1], "train")]:
        step(*args)
    assert log.messages[-1].endswith("again: `x` changed from f32[3] to f32[1].")


def test_warning_comes_when_they_pile_up_and_then_ever_less_often(caplog):
    step, counts = ag.compile(lambda x: x), []
    for length in range(1, 2 * PILED_UP + 2):
        step(np.ones(length))
        counts.append(len(caplog.records))
    assert counts == [0] * PILED_UP + [1] * PILED_UP + [2]
    assert "`x` changed from" in caplog.text and "ag.Pad" in caplog.text


def test_scalar_that_returns_as_an_array_reuses_the_executable():
    def update(w, count, loss):
        return w * 0.5, count + jnp.int32(1), 0.9 * loss + w.sum()

    step, traces = counted(update)
    state = step(X, 0, 0.0)
    with xla_compilations() as compiled:
        state = step(*step(*state))
    assert (len(traces), len(compiled), int(state[1])) == (2, 0, 3)


class Terminal(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.written = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "tracing" in text:
            self.written.set()
        return super().write(text)


@pytest.mark.parametrize(
    ("kind", "quiet", "shown"),
    [("terminal", 0, True), ("notebook", 0, True), ("terminal", 600, False), ("file", 0, False)],
)
def test_progress_shows_only_when_slow_and_watched(kind, quiet, shown, monkeypatch):
    notebook = type("OutStream", (Terminal,), {"__module__": "ipykernel.iostream"})
    terminal = (notebook if kind == "notebook" else Terminal)(kind == "terminal")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)

    @ag.compile
    def slow(x):
        terminal.written.wait(60 if shown else 0.05)
        return x

    slow(X)
    text = terminal.getvalue()
    assert ("compiling slow" in text and text.endswith("  \r")) if shown else not text
