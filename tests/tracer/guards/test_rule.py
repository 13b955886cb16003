"""Each lookup of the user's code is checked, and a pytree that it hands on is checked whole."""

import copy
import dataclasses
import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anfgrad as ag
from tests.support.api import counted
from tests.support.control_flow import load

X = jnp.ones(2)

SCRIPT = """
import collections, dataclasses, functools, logging, types
import equinox as eqx, flax.linen as nn, jax, jax.numpy as jnp, optax
from flax import nnx, struct
from jax import lax
import anfgrad as ag

class Settings:
    rate, epoch = 2.0, 0

class Base:
    rate = 2.0
    table = {"rate": 2.0}

    def method(self, x): return 2 * x
    def __call__(self, x): return 2 * x
    def __matmul__(self, x): return 2 * x
    def __getitem__(self, key): return 2.0
    def __iter__(self): return iter([2.0])

    @property
    def scale(self): return 2.0

    @staticmethod
    def static(x): return 2 * x

    @classmethod
    def by_class(cls, x): return cls.rate * x

class Child(Base):
    def __init__(self): self.shift = 0.0
    def inherited(self, x): return super().method(x)
    def inherited_rate(self, x): return super().rate * x
    def inherited_scale(self, x): return super().scale * x
    def by_type(self, x): return type(self).rate * self.__class__.rate * x

class Other(Base):
    def method(self, x): return 5 * x

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Teacher:
    w: object
    epoch: int = dataclasses.field(default=0, metadata={"static": True})
    settings: object = dataclasses.field(default=None, metadata={"static": True})
    rate = 2.0

    def total(self): return sum(jax.tree.leaves(self))
    def weight(self): return self.w
    def loss(self, x): return (self.w * x).sum()
    def whole(self, x): return total(self) * x

@jax.tree_util.register_pytree_node_class
class Slotted:
    __slots__ = ("w",)
    def __init__(self, w): self.w = w
    def tree_flatten(self): return (self.w,), None
    @classmethod
    def tree_unflatten(cls, _, parts): return cls(*parts)

@jax.tree_util.register_pytree_node_class
class Boxed:
    def __init__(self, w): self.box = types.SimpleNamespace(w=w)
    def tree_flatten(self): return (self.box.w,), None
    @classmethod
    def tree_unflatten(cls, _, parts): return cls(*parts)

class Registered:
    def __init__(self, w): self.box = types.SimpleNamespace(w=w)
jax.tree_util.register_pytree_node(
    Registered, lambda node: ((node.box.w,), None), lambda _, parts: Registered(*parts)
)

def forwarding(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs): return f(*args, **kwargs)
    return wrapper

def peeking(f):
    def wrapper(*args): return f(*args) * args[0].scale.get_value()
    return wrapper

class Trainer(nnx.Module):
    def __init__(self):
        self.trained, self.fixed, self.rates = linear(0), linear(1), {"a": [2.0]}
        self.scale, self.epoch = nnx.Param(2.0), 0
    def loss(self, x):
        return (self.fixed(x) * self.rates["a"][0] * self.scale.get_value() * x).sum()
    decorated, peeked = forwarding(forwarding(loss)), peeking(lambda self, x: x)
    def whole(self, x): return total(nnx.state(self)).sum() * x.sum()

class Meta(type):
    rate = 2.0

class Operand(metaclass=Meta):
    def __init__(self): self.scale = 2.0
    def __mul__(self, x): return self.scale * x
    @functools.cached_property
    def cached(self): return 2.0

def linear(seed): return nnx.Linear(2, 2, rngs=nnx.Rngs(seed))

class Model(nnx.Module):
    rate = 2.0

    def __init__(self):
        self.first, self.layers = linear(0), nnx.List([linear(1)])
        self.heads = nnx.Dict({"a": linear(2)})
        self.settings, self.epoch, self.activation = Settings(), 0, jnp.tanh

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.activation(self.heads["a"](self.first(x))) * self.rate * self.settings.rate

    def loss(self, x): return self(x).sum()

class Wider(nnx.Linear):
    def __call__(self, x): return 2 * super().__call__(x)

class Stack(nnx.List):
    def __call__(self, x):
        for layer in self:
            x = layer(x)
        return x

class Frozen(eqx.Module):
    w: jax.Array
    settings: Settings = eqx.field(static=True)
    def __call__(self, x): return self.w * x * self.settings.rate

class Linen(nn.Module):
    @nn.compact
    def __call__(self, x): return self.activate(x)
    def activate(self, x): return 2 * x

def helper(x, rate=2.0, *, shift=0.0): return rate * x + shift
def edited(x, rate=2.0, *, shift=0.0): return 7 * rate * x
def edited_method(self, x): return 7 * x
def edited_getter(self): return 7.0
def total(tree): return sum(jax.tree.leaves(tree))
def weight_of(teacher): return teacher.w
def first_of(*trees): return trees[0].w
def same(tree): return tree
@ag.compile
def quiet(x): return x if Settings.rate else Settings.epoch * x
def rate_of(options): return options["rate"]

child, layer, model, wider = Child(), linear(0), Model(), Wider(2, 2, rngs=nnx.Rngs(0))
stack, chain = Stack([linear(0)]), nnx.Sequential(linear(0), helper)
norm, mapped, bound = nnx.LayerNorm(2, rngs=nnx.Rngs(0)), jax.vmap(layer), layer.__call__
teacher, slotted = Teacher(2.0, settings=Settings()), Slotted(2.0)
nested, state = (Teacher([Teacher(2.0)]),), nnx.state(layer)
frozen, linen, jitted = Frozen(jnp.ones(2), Settings()), Linen(), jax.jit(helper)
by_value = Teacher(2.0, settings=types.SimpleNamespace(rate=2.0))
weights, ordered = {"a": 1.0, "b": 2.0}, collections.OrderedDict(a=1.0, b=2.0)
options, partial = {"rate": 2.0, "epoch": 0}, functools.partial(helper, rate=2.0)
leaves_of_teacher, inner = functools.partial(jax.tree.leaves, teacher), ag.compile(helper)
compiled_model, partial_tree = ag.compile(model), jax.tree_util.Partial(weight_of, teacher)
def backward(_, g): return (options["rate"] * g,)
def edited_backward(_, g): return (7 * g,)
custom = jax.custom_vjp(same)
custom.defvjp(lambda x: (x, None), backward)
boxed, operand, tagged = Boxed(2.0), Operand(), nnx.Param(1.0, settings=Settings())
registered, trainer = Registered(2.0), Trainer()
eye = lambda: nnx.Param(3 * jnp.eye(2))
"""

# What `f(x)` returns, and a change to what it read.
CLOSED_OVER = [
    ("layer(x)", "layer.kernel = eye()"),
    ("layer(x)", "layer.bias = nnx.Param(jnp.ones(2))"),
    ("x @ layer.kernel", "layer.kernel = eye()"),
    ("bound(x)", "layer.kernel = eye()"),
    ("mapped(x[None])", "layer.kernel = eye()"),
    ("jax.jit(Model.__call__)(model, x)", "model.first.kernel = eye()"),
    ("ag.grad(model.loss)(x)", "model.first.kernel = eye()"),
    ("compiled_model(x)", "model.first.kernel = eye()"),
    ("jax.jit(lambda g: g())(partial_tree) * x", "teacher.w = 3.0"),
    ("jax.grad(lambda x: custom(x).sum())(x)", "backward.__code__ = edited_backward.__code__"),
    ("ag.grad(lambda x: custom(x).sum())(x)", "options['rate'] = 3.0"),
    ("wider(x)", "wider.kernel = eye()"),
    ("stack(x)", "stack[0] = linear(5)"),
    ("stack(x)", "stack.append(linear(5))"),
    ("chain(x)", "chain.layers[0] = linear(5)"),
    ("chain(x)", "helper.__code__ = edited.__code__"),
    ("norm(x.at[0].set(3))", "norm.epsilon = 5"),
    ("model(x)", "model.first = linear(5)"),
    ("model(x)", "model.layers[0].kernel = eye()"),
    ("model(x)", "model.layers.append(linear(5))"),
    ("model(x)", "model.heads['a'] = linear(5)"),
    ("model(x)", "model.activation = jnp.exp"),
    ("nnx.merge(*nnx.split(model))(x)", "model.first.kernel = eye()"),
    ("nnx.clone(model)(x)", "model.settings.rate = 3.0"),
    ("total(nnx.state(model)).sum()", "model.extra = eye()"),
    ("len(jax.tree.leaves(nnx.state(layer, 'a'))) * x", "layer.bias.set_metadata(tag='a')"),
    ("total(state)", "state['kernel'] = eye()"),
    ("jax.tree.leaves(teacher)[0] * x", "teacher.w = 3.0"),
    ("jax.tree.leaves(tree=teacher)[0] * x", "teacher.w = 3.0"),
    ("optax.tree.norm([teacher]) * x", "teacher.w = 3.0"),
    ("teacher.total() * x", "teacher.w = 3.0"),
    ("total(teacher) * x", "teacher.w = 3.0"),
    ("total(same(teacher)) * x", "teacher.w = 3.0"),
    ("first_of(teacher) * x", "teacher.w = 3.0"),
    ("total(slotted) * x", "slotted.w = 3.0"),
    ("total(nested) * x", "nested[0].w[0].w = 3.0"),
    ("leaves_of_teacher()[0] * x", "teacher.w = 3.0"),
    ("lax.cond(x[0] > 0, lambda: teacher, lambda: teacher).w", "teacher.w = 3.0"),
    ("jax.jit(weight_of)(teacher) * x", "teacher.w = 3.0"),
    ("child.method(x)", "Base.method = edited_method"),
    ("child.method(x)", "Child.method = edited_method"),
    ("child.method(x)", "child.method = edited"),
    ("child.method(x)", "child.__class__ = Other"),
    ("child.method(x)", "Base.method.__code__ = edited_method.__code__"),
    ("Child().method(x)", "Base.method = edited_method"),
    ("Child().shift + x", "Child.__init__ = lambda self: setattr(self, 'shift', 1.0)"),
    ("child(x)", "Child.__call__ = edited_method"),
    ("jax.vmap(child)(x)", "Base.__call__ = edited_method"),
    ("child @ x", "Base.__matmul__ = edited_method"),
    ("child[0] * x", "Base.__getitem__ = lambda self, key: 3.0"),
    ("sum(child) * x", "Child.__iter__ = lambda self: iter([3.0])"),
    ("child.scale * x", "Base.scale = property(edited_getter)"),
    ("child.scale * x", "Base.scale.fget.__code__ = edited_getter.__code__"),
    ("child.static(x)", "Base.static = staticmethod(edited)"),
    ("Child.by_class(x)", "Base.by_class = classmethod(edited_method)"),
    ("linen.apply({}, x)", "Linen.activate = edited_method"),
    ("linen.apply({}, x)", "Linen.__call__ = edited_method"),
    ("helper(x)", "helper.__code__ = edited.__code__"),
    ("jitted(x)", "helper.__code__ = edited.__code__"),
    ("inner(x)", "helper.__code__ = edited.__code__"),
    ("helper(x)", "helper.__defaults__ = (3.0,)"),
    ("helper(x)", "helper.__kwdefaults__['shift'] = 3.0"),
    ("partial(x)", "partial.keywords['rate'] = 3.0"),
    ("child.by_class(x)", "Base.rate = 3.0"),
    ("child.by_class(x)", "Child.rate = 3.0"),
    ("child.by_type(x)", "Base.rate = 3.0"),
    ("Child().rate * x", "Base.rate = 3.0"),
    ("Child().table['rate'] * x", "Base.table['rate'] = 3.0"),
    ("getattr(Child(), 'new', 2.0) * x", "Base.new = 3.0"),
    ("child.inherited(x)", "Base.method = edited_method"),
    ("child.inherited_rate(x)", "Base.rate = 3.0"),
    ("child.inherited_scale(x)", "Base.scale = property(edited_getter)"),
    ("frozen(x)", "frozen.settings.rate = 3.0"),
    ("total(boxed) * x", "boxed.box.w = 3.0"),
    ("total(registered) * x", "registered.box.w = 3.0"),
    ("ag.grad(lambda x: custom(x).sum())(x)", "custom.defvjp(custom.fwd, edited_backward)"),
    ("ag.grad(teacher.loss)(x)", "teacher.w = 3.0"),
    ("jax.vmap(teacher.whole)(x)", "teacher.w = 3.0"),
    ("ag.grad(trainer.loss)(x)", "trainer.fixed.kernel = eye()"),
    ("ag.grad(trainer.loss)(x)", "trainer.rates['a'][0] = 3.0"),
    ("ag.grad(trainer.loss)(x)", "trainer.scale.set_value(3.0)"),
    ("ag.grad(trainer.whole)(x)", "trainer.trained.kernel = eye()"),
    ("ag.grad(lambda x: ag.grad(trainer.loss)(x).sum())(x)", "trainer.scale.set_value(3.0)"),
    ("ag.recompute(trainer.loss)(x)", "trainer.scale.set_value(3.0)"),
    ("ag.compile(trainer.loss)(x)", "trainer.scale.set_value(3.0)"),
    ("trainer.decorated(x)", "trainer.fixed.kernel = eye()"),
    ("ag.grad(trainer.decorated)(x)", "trainer.fixed.kernel = eye()"),
    ("trainer.peeked(x)", "trainer.scale.set_value(3.0)"),
    ("forwarding(jax.tree.leaves)(teacher)[0] * x", "teacher.w = 3.0"),
    ("operand * x", "operand.scale = 3.0"),
    ("operand.cached * x", "operand.cached = 3.0"),
    ("Operand.rate * x", "Meta.rate = 3.0"),
    ("vars(Model)['rate'] * x", "Model.rate = 3.0"),
    ("tagged.settings.rate * x", "tagged.settings.rate = 3.0"),
    ("jnp.array([*weights.values()])", "weights['a'] = weights.pop('a')"),
    ("jnp.array([weights[key] for key in weights])", "weights['a'] = weights.pop('a')"),
    ("jnp.array(jax.tree.leaves(ordered))", "ordered.move_to_end('a')"),
    ("rate_of(options) * x", "options['rate'] = 3.0"),
]
# The same, where `m` is the argument that is named first.
PASSED = [
    ("model", "m(x)", "model.settings.rate = 3.0"),
    ("model", "m(x)", "Settings.rate = 3.0"),
    ("model", "m(x)", "Model.rate = 3.0"),
    ("model", "m(x)", "Model.__call__ = edited_method"),
    ("model", "ag.grad(lambda m: m(x).sum())(m)['first']['bias'][...]", "Settings.rate = 3.0"),
    ("chain", "m(x)", "helper.__code__ = edited.__code__"),
    ("teacher", "m.settings.rate * x", "teacher.settings.rate = 3.0"),
    ("teacher", "m.rate * x", "Teacher.rate = 3.0"),
    ("teacher", "m.weight() * x", "Teacher.weight = edited_getter"),
    ("by_value", "m.settings.rate * x", "by_value.settings.rate = 3.0"),
    ("frozen", "m(x)", "frozen.settings.rate = 3.0"),
    ("frozen", "m(x)", "Frozen.__call__.__code__ = edited_method.__code__"),
]
UNREAD = "model.settings.epoch += 1; Settings.epoch += 1; Base.unread = 1; options['epoch'] += 1"


def script(tmp_path, text):
    return load(tmp_path / "script.py", SCRIPT + text)["helper"].__globals__


def follows(names, change, *args):
    step, traces = counted(names["f"], interpret=True)
    before = step(*args)
    exec(UNREAD, names)
    step(*args)
    assert len(traces) == 1
    exec(change, names)
    after, _ = step(*args), step(*args)
    assert not np.allclose(after, before) and len(traces) == 2
    with jax.disable_jit():
        np.testing.assert_allclose(after, names["f"](*args), rtol=1e-5)


@pytest.mark.parametrize(("read", "change"), CLOSED_OVER)
def test_change_to_what_is_closed_over(read, change, tmp_path):
    follows(script(tmp_path, f"def f(x):\n    return {read}\n"), change, X)


@pytest.mark.parametrize(("argument", "read", "change"), PASSED)
def test_change_behind_an_argument(argument, read, change, tmp_path):
    names = script(tmp_path, f"def f(m, x):\n    return {read}\n")
    follows(names, change, names[argument], X)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("layer(x)", "layer.kernel = eye()"),
        ("jax.tree.leaves(teacher)[0] * x", "teacher.w = 3.0"),
        ("child.method(x)", "Base.method = edited_method"),
        ("helper(x)", "helper.__code__ = edited.__code__"),
    ],
)
def test_change_without_source(read, change):
    exec(SCRIPT + f"def f(x):\n    return {read}\n", names := {"__name__": "typed_in"})
    follows(names, change, X)


@pytest.mark.parametrize(
    ("function", "change"),
    [
        ("helper", "helper.__code__ = edited.__code__"),
        ("child", "Base.__call__ = edited_method"),
        ("model", "Model.__call__ = edited_method"),
        ("model", "model.settings.rate = 3.0"),
        ("jax.checkpoint(layer)", "layer.kernel = eye()"),
        ("jax.checkpoint(bound)", "layer.kernel = eye()"),
        ("functools.partial(jax.tree.reduce, jnp.add, teacher)", "teacher.w = 3.0"),
    ],
)
def test_change_to_the_compiled_function_itself(function, change, tmp_path):
    names = script(tmp_path, f"f = {function}\n")
    step = ag.compile(names["f"], interpret=True)
    before = step(X)
    exec(change, names)
    assert not np.allclose(step(X), before)
    jax.clear_caches()
    np.testing.assert_allclose(step(X), names["f"](X), rtol=1e-5)


@pytest.mark.parametrize(
    "read",
    [
        "ag.grad(teacher.loss)(x)",
        "jax.vmap(teacher.loss)(x)",
        "ag.grad(trainer.loss)(x)",
        "jax.grad(trainer.loss)(x)",
        "trainer.decorated(x)",
        "ag.grad(lambda x: trainer.decorated(x))(x)",
    ],
)
def test_a_wrapped_method_does_not_hand_on_its_owner(read, tmp_path):
    names = script(tmp_path, f"def f(x):\n    return {read}\n")
    step, traces = counted(names["f"], interpret=True)
    for _ in range(3):
        step(X)
        exec("teacher.epoch += 1; trainer.epoch += 1; trainer.trained.kernel[...] += 1", names)
    assert len(traces) == 1


@pytest.mark.parametrize("is_hashed", [True, False])
@pytest.mark.parametrize("is_in_module", [True, False])
def test_equal_static_objects_that_part_ways(is_hashed, is_in_module):
    @dataclasses.dataclass(unsafe_hash=True)
    class Config:
        rate: int = dataclasses.field(default=2, hash=is_hashed)

    class Module(nnx.Module):
        def __init__(self):
            self.config = Config()

    def config(x):
        return x.config if is_in_module else x

    make = Module if is_in_module else Config
    step, a, b = ag.compile(lambda x: X[0] * config(x).rate, interpret=True), make(), make()
    assert [step(a), step(b)] == [2, 2]
    config(b).rate = 3
    assert [step(b), step(a)] == [3, 2]
    config(a).rate = 5
    assert [step(a), step(make()), step(b)] == [5, 2, 3]


def test_the_log_names_the_change_to_a_static_argument(caplog):
    @dataclasses.dataclass(unsafe_hash=True)
    class Config:
        rate: int = 2

    step, config = ag.compile(lambda config: X * config.rate, interpret=True), Config()
    step(config)
    config.rate = 3
    with caplog.at_level(logging.INFO, "anfgrad"):
        step(config)
    assert "`config.rate`, which it read, changed from 2 to 3" in caplog.text


def test_equal_static_field_that_is_another_object(tmp_path):
    names = script(tmp_path, "def f(m):\n    return m.settings.rate * m.w\n")
    step, first = ag.compile(names["f"], interpret=True), names["by_value"]
    second = copy.deepcopy(first)
    assert (step(first), step(second), step(second)) == (4, 4, 4)
    second.settings.rate = 3.0
    assert (step(second), step(first), step(second)) == (6, 4, 6)


@pytest.mark.parametrize(
    ("body", "between"),
    [
        ("x = model(x)", "model.epoch += 1; nnx.split(model)"),
        ("x = model.rate * x", "model.first.bias[...] += 1"),
        ("x = quiet(x)", "Settings.epoch += 1"),
        ("x = layer(x)", "nnx.update(layer, nnx.state(layer)); ag.compile(same)(layer)"),
        ("x = weight_of(teacher) * teacher.weight() * x", "teacher.epoch += 1"),
        ("x = x if teacher is None else rate_of(options) * x", "teacher.epoch += 1"),
        ("teacher.epoch += 1; x = total(teacher) * x", ""),
        ("Settings.epoch += 1; x = x + 0 * Settings().epoch", ""),
        ("type(model.settings).epoch += 1; x = x + 0 * model.settings.epoch", ""),
        ("ordered[x.shape] = 1.0; ordered.move_to_end(x.shape)", ""),
        ("x = weights.setdefault(x.shape, 2.0) * x", ""),
        ("logging.getLogger('a').info('%s', child)", "child.shift += 1"),
        ("x = jax.tree.map(functools.partial(Child.method, child), x)", "child.shift += 1"),
    ],
)
def test_loop_is_traced_once_for_each_signature(body, between, tmp_path):
    names = script(tmp_path, f"def f(x):\n    {body}\n    return x\n")
    step, traces = counted(names["f"], interpret=True)
    for _ in range(3):
        step(X), step(X[None])
        exec(between, names)
    assert len(traces) == 2


@pytest.mark.parametrize("has_source", [True, False])
def test_module_that_trains_itself_is_traced_once(has_source, tmp_path, caplog):
    text = """
class Trainer(nnx.Module):
    def __init__(self):
        self.model = Model()
        self.optimizer = nnx.Optimizer(self.model, optax.sgd(0.1), wrt=nnx.Param)

    def step(self, x):
        self.optimizer.update(self.model, ag.grad(lambda model: model(x).sum())(self.model))
"""
    names = script(tmp_path, text) if has_source else {"__name__": "typed_in"}
    if not has_source:
        exec(SCRIPT + text, names)
    caplog.set_level(logging.INFO, "anfgrad")
    step = ag.compile(names["Trainer"]().step, interpret=True)
    for _ in range(3):
        step(X)
    assert not caplog.messages


def test_function_in_a_static_field_that_is_never_called(tmp_path):
    names = script(tmp_path, "model.report = lambda: Settings.epoch\n")
    step, traces = counted(lambda model, x: model(x), interpret=True)
    for names["Settings"].epoch in range(3):
        step(names["model"], X)
    assert len(traces) == 1


def test_helper_that_another_thread_is_tracing_has_not_changed():
    inside, leave = threading.Event(), threading.Event()

    def helper(x):
        return 2 * x

    def slow(x):
        x = helper(x)
        inside.set()
        leave.wait()
        return x

    step, traces = counted(helper)
    step(X)
    thread = threading.Thread(target=ag.compile(slow), args=(X,))
    thread.start()
    try:
        assert inside.wait(60)
        step(X)
    finally:
        leave.set()
        thread.join()
    assert len(traces) == 1


def test_log_names_what_changed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "anfgrad")
    names = script(tmp_path, "def f(x):\n    return child.method(helper(layer(x)))\n")
    step = ag.compile(names["f"], interpret=True)
    step(X)
    for change in ("layer.kernel = eye()", "helper.__code__ = edited.__code__"):
        exec(change, names)
        step(X)
    assert "`layer.kernel`, which it read, is another Param" in caplog.messages[0]
    assert "`helper.__code__`, which it read, was replaced" in caplog.messages[1]
