"""What a function read from outside is never stale, and what it did not read costs nothing."""

import argparse
import dataclasses
import functools
import logging
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import anfgrad as ag
from tests.support.api import counted, xla_compilations
from tests.support.control_flow import load

X = jnp.float32(1.0)

SCRIPT = """
import collections, copy, dataclasses, functools, types
import jax, jax.numpy as jnp
from jax import lax
import anfgrad as ag

rate, epoch, verbose, count, history = 2.0, 0, False, 0, []
cfg = {"rate": 2.0, "epoch": 0, "inner": {"rate": 2.0}}
args = types.SimpleNamespace(rate=2.0, epoch=0, inner=types.SimpleNamespace(rate=2.0))
rates, activation = [2.0], jnp.abs

class Config:
    rate = 2.0

@dataclasses.dataclass
class Options:
    rate: float = 2.0

    @property
    def doubled(self):
        return 2 * self.rate

class Dotted:
    def __init__(self):
        self.entries = cfg

    def __getattr__(self, key):
        return self.entries[key]

    def __getitem__(self, key):
        return self.entries[key]

options, dotted, mapping, key = Options(), Dotted(), collections.UserDict(rate=2.0), "rate"
chain, proxy = collections.ChainMap({}, cfg["inner"]), types.MappingProxyType(cfg["inner"])

def helper(x):
    return x * rate

def body(x, _):
    return x * rate, None

jitted, compiled = jax.jit(helper), ag.compile(helper)
"""
# How a function gets at a 2, and the line that turns it into a 3.
READS = {
    "x * rate": "rate = 3.0",
    "x * cfg['rate']": "cfg['rate'] = 3.0",
    "x * cfg['inner']['rate']": "cfg['inner'] = {'rate': 3.0}",
    "x * cfg['inner'].get('new', 2.0)": "cfg['inner']['new'] = 3.0",
    "x * dict(**cfg['inner'])['rate']": "cfg['inner']['rate'] = 3.0",
    "x * args.inner.rate": "args.inner.rate = 3.0",
    "x * Config.rate": "Config.rate = 3.0",
    "x * options.doubled / 2": "options.rate = 3.0",
    "x * mapping['rate']": "mapping['rate'] = 3.0",
    "x * mapping.get('rate')": "mapping['rate'] = 3.0",
    "x * sum(rates)": "rates.append(1.0)",
    "x * rates[-1]": "rates[0] = 3.0",
    "activation(-2 * x)": "activation = lambda x: 1 - x",
    "helper(x)": "rate = jnp.float32(3)",
    "jitted(x)": "rate = 3.0",
    "compiled(x)": "rate = 3.0",
    "lax.scan(body, x, length=1)[0]": "rate = 3.0",
    "ag.grad(ag.cell(helper))(x)": "rate = 3.0",
}
ONLY_WITH_SOURCE = {
    "x * getattr(args, 'new', 2.0)": "args.new = 3.0",
    "x * getattr(args, key)": "args.rate = 3.0",
    "x * chain['rate']": "cfg['inner']['rate'] = 3.0",
    "x * proxy['rate']": "cfg['inner']['rate'] = 3.0",
    "x * cfg[key]": "cfg['rate'] = 3.0",
    "x * dotted.rate": "cfg['rate'] = 3.0",
    "x * dotted['rate']": "cfg['rate'] = 3.0",
    "x * dataclasses.asdict(options)['rate']": "options.rate = 3.0",
    "x * dataclasses.replace(options).rate": "options.rate = 3.0",
    "x * copy.deepcopy(options).rate": "options.rate = 3.0",
    "x * vars(args.inner)['rate']": "args.inner.rate = 3.0",
    "(lambda c: x * c.rate)(args)": "args.rate = 3.0",
    "x * rate if x > 0 else x": "rate = 3.0",
}


def script(tmp_path, text, has_source=True):
    if has_source:
        return load(tmp_path / "script.py", SCRIPT + text)["helper"].__globals__
    exec(SCRIPT + text, namespace := {"__name__": "typed_in"})
    return namespace


@pytest.mark.parametrize(
    ("read", "change", "has_source"),
    [(*case, has_source) for case in READS.items() for has_source in (True, False)]
    + [(*case, True) for case in ONLY_WITH_SOURCE.items()],
)
def test_change_gives_the_new_result(read, change, has_source, tmp_path):
    names = script(tmp_path, f"def f(x):\n    return {read}\n", has_source)
    step, traces = counted(names["f"], interpret=True)
    assert step(X) == 2
    exec("epoch += 1; args.epoch += 1; cfg['epoch'] += 1; history.append(1); unrelated = 1", names)
    assert (step(X), len(traces)) == (2, 1)
    exec(change, names)
    assert (step(X), step(X), len(traces)) == (3, 3, 2)


@pytest.mark.parametrize("callee", ["jitted(x)", "compiled(x)", "lax.scan(body, x, length=1)[0]"])
def test_callee_whose_trace_was_cached_earlier(callee, tmp_path):
    names = script(tmp_path, f"def f(x):\n    return {callee}\n")
    assert ag.compile(names["f"])(X) == 2
    step = ag.compile(names["f"])
    assert step(X) == 2
    names["rate"] = 3.0
    assert step(X) == 3


@pytest.mark.parametrize("callee", ["jitted(x[0])", "lax.scan(body, x[0], length=1)[0]"])
def test_cached_callee_at_a_new_signature_and_in_another_function(callee, tmp_path):
    names = script(tmp_path, f"def f(x):\n    return {callee}\n")
    step = ag.compile(names["f"], interpret=True)
    assert step(np.ones(1)) == 2
    names["rate"] = 3.0
    assert step(np.ones(2)) == 3
    names["rate"] = 4.0
    assert ag.compile(names["f"], interpret=True)(np.ones(2)) == 4


def test_import_within_the_function(monkeypatch):
    module = types.ModuleType("my_settings")
    monkeypatch.setitem(sys.modules, "my_settings", module)
    module.rate = module.shift = 2.0

    @ag.compile(interpret=True)
    def f(x):
        import my_settings
        from my_settings import rate

        return x * rate + my_settings.shift

    assert f(X) == 4
    module.rate = 3.0
    assert f(X) == 5
    module.shift = 3.0
    assert f(X) == 6


def test_loop_that_changes_what_was_never_read(tmp_path):
    text = """
def f(x):
    if verbose:
        print(epoch, cfg["epoch"], args.epoch)
    return x * cfg["rate"] * args.rate * rate
"""
    names = script(tmp_path, text)
    step, traces = counted(names["f"])
    for _ in range(3):
        assert step(X) == 8
        exec("epoch += 1; cfg['epoch'] += 1; args.epoch += 1; rate = float('2')", names)
    assert len(traces) == 1


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize(
    "line",
    [
        "count += 1",
        "count = count + 1",
        "count = x.size; x = x + 0 * count",
        "history.append(len(history))",
        "cfg['epoch'] = cfg['epoch'] + 1",
        "args.epoch += 1; x = x + 0 * args.epoch",
    ],
)
def test_own_counter_does_not_trace_for_ever(line, has_source, tmp_path):
    text = f"def f(x):\n    global count\n    {line}\n    return x\n"
    function = script(tmp_path, text, has_source)["f"]
    (first, traces), (second, others) = counted(function), counted(function)
    for _ in range(3):
        first(X), first(X[None, None].repeat(2)), second(X)
    assert (len(traces), len(others)) == (2, 1)


def test_closure_and_its_logged_reason(caplog):
    caplog.set_level(logging.INFO, "anfgrad")
    rate, options = 2.0, argparse.Namespace(scale={"by": 1})
    step = ag.compile(lambda x: x * rate * options.scale["by"])
    assert step(X) == 2
    rate = 3.0
    assert step(X) == 3
    options.scale["by"] = 2
    assert step(X) == 6
    assert "`rate`, which it read, changed from 2.0 to 3.0" in caplog.messages[0]
    assert "`options.scale['by']`, which it read, changed from 1 to 2" in caplog.messages[1]


def test_flag_that_goes_back_and_forth_is_traced_twice():
    training = True
    step, traces = counted(lambda x: x if training else -x)
    for training in [True, False] * 3:
        assert step(X) == (1 if training else -1)
    assert len(traces) == 2


def test_rebound_array_compiles_nothing():
    table, new = jnp.ones(3), jnp.full(3, 2.0, jnp.float32)
    step = ag.compile(lambda x: (x * table).sum())
    assert step(X) == 3
    table = new
    with xla_compilations() as compiled:
        assert (step(X), compiled) == (6, [])


@dataclasses.dataclass(slots=True, eq=False)
class Settings:
    rate: float = 2.0


class Trainer:
    def __init__(self):
        self.settings, self.step, self.traces = Settings(), 0, 0

    @property
    def rate(self):
        return self.settings.rate

    @property
    def is_done(self):
        return self.step > 10

    def plain(self, x):
        self.traces += 1
        return x * self.rate * types.SimpleNamespace(step=1).step

    decorated = ag.compile(plain)


@pytest.mark.parametrize(
    "bind",
    [
        lambda trainer: trainer.decorated,
        lambda trainer: ag.compile(trainer.plain),
        lambda trainer: ag.compile(functools.partial(Trainer.plain, trainer)),
    ],
)
def test_attributes_of_self(bind):
    trainer = Trainer()
    step = bind(trainer)
    for trainer.step in range(3):
        assert step(X) == 2
    trainer.settings.rate = 3.0
    assert (step(X), trainer.traces) == (3, 2)


def test_config_within_a_linen_module():
    class Scale(nn.Module):
        settings: Settings

        def __call__(self, x):
            return x * self.settings.rate

    model = Scale(Settings())
    step = ag.compile(lambda x: model.apply({}, x))
    assert step(X) == 2
    model.settings.rate = 3.0
    assert step(X) == 3


def test_nnx_module_that_is_closed_over_while_another_step_trains_it():
    linear, dropout = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Dropout(1.0, deterministic=True)
    model = nnx.Sequential(linear, dropout)
    predict, traces = counted(lambda x: model(x[None])[0])

    @ag.compile
    def train(linear):
        linear.bias[...] += 1

    before = predict(X)
    assert (predict(X), len(traces)) == (before, 1)
    train(linear)
    assert predict(X) == before + 1
    model.train()
    assert predict(X) == 0


def test_sink_and_outer_transforms_see_the_change():
    rate = 2.0
    step = ag.compile(lambda total, x: (total + rate * x, None))
    for rate in (2.0, 3.0):
        assert ag.sink(step, X, jnp.ones(2))[0] == 1 + 2 * rate
        assert jax.grad(lambda x: step(X, x)[0])(X) == rate


def test_function_that_reads_only_libraries_checks_only_its_code():
    step = ag.compile(lambda x: lax.sin(jnp.sum(x)))
    step(X)
    (location,) = step._last[1].guard.locations.values()
    assert location.value is step.fn.__code__


def test_traced_value_left_in_an_attribute_is_named(caplog):
    class Trainer:
        total = 0.0

        @ag.compile(interpret=True)
        def step(self, x):
            self.total += x

    Trainer().step(X)
    assert "assigns a traced value to `self.total`" in caplog.text
