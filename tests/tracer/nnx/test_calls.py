"""Flax NNX objects, against `nnx.jit`, `nnx.grad` and plain Python."""

import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx
from numpy.testing import assert_allclose

import anfgrad as ag

X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3)
SGD = optax.sgd(0.1, momentum=0.9)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


class Counter(nnx.Module):
    def __init__(self):
        self.count, self.weight, self.step = nnx.Variable(jnp.int32(0)), nnx.Param(jnp.ones(())), 1

    def __call__(self, x=1.0):
        self.count[...] += self.step
        return x * self.weight * self.count


def assert_same(ours, theirs):
    def leaves(tree):
        is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]

    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(leaves(ours), leaves(theirs)):
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def train(compile, value_and_grad, mark=lambda fn: fn):
    model, rngs = Net(), nnx.Rngs(noise=1)
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)

    def loss(model, rngs):
        y = mark(lambda model, x: model(x))(model, X + jax.random.normal(rngs.noise(), X.shape))
        return ((y - X) ** 2).mean()

    @compile
    def step(model, optimizer, rngs):
        value, grads = value_and_grad(loss)(model, rngs)
        optimizer.update(model, grads)
        return value, grads

    results = []
    for mode in (model.train, lambda: None, model.eval, model.train):
        mode()
        results.append(jax.tree.map(jnp.copy, step(model, optimizer, rngs=rngs)))
    return results, nnx.state((model, optimizer, rngs))


@pytest.fixture(scope="module")
def trained_by_flax():
    return train(nnx.jit, nnx.value_and_grad)


@pytest.mark.parametrize(
    "compile, mark",
    [
        (ag.compile, ag.cell),
        (ag.compile(donate_argnums=(0, 1), memory_budget="min"), ag.recompute),
        (lambda fn: fn, ag.no_recompute),
    ],
)
def test_training_matches_flax(trained_by_flax, compile, mark):
    assert_same(train(compile, ag.value_and_grad, mark), trained_by_flax)


def test_lora_leaves_the_frozen_base_alone():
    def run(compile, grad):
        model = nnx.LoRALinear(3, 3, lora_rank=3, rngs=nnx.Rngs(0))
        optimizer, base = nnx.Optimizer(model, SGD, wrt=nnx.LoRAParam), model.kernel[...]

        @compile
        def step(model, optimizer):
            loss = lambda model: (model(X) ** 2).sum()
            optimizer.update(model, grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))

        step(model, optimizer), step(model, optimizer)
        return nnx.state((model, optimizer)), model.kernel[...] is base and not base.is_deleted()

    ours, is_untouched = run(ag.compile(donate_argnums=(0, 1)), ag.grad)
    assert is_untouched
    assert_same(ours, run(nnx.jit, nnx.grad)[0])


def test_changes_between_calls_are_noticed():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers, self.scales = nnx.List([Counter()]), {"b": [1], "a": [2]}
            self.offset = jnp.zeros(())

    traces = []

    def f(stack):
        traces.append(1)
        total = sum(c() * c.weight.get_metadata("gain", 1) for c in stack.layers)
        return total * next(iter(stack.scales.values()))[-1] + stack.offset

    changes = [
        lambda s: None,
        lambda s: s.layers[0].weight.set_value(jnp.array(2, "float32")),
        lambda s: setattr(s.layers[0], "weight", nnx.Param(jnp.array(5, "float32"))),
        lambda s: setattr(s, "offset", jnp.ones(())),
        lambda s: setattr(s.layers[0], "step", 2),
        lambda s: s.layers.append(Counter()),
        lambda s: s.layers.__setitem__(1, s.layers[0]),
        lambda s: s.scales["b"].append(3),
        lambda s: s.layers[0].weight.set_metadata(gain=7),
    ]
    step, ours, theirs = ag.compile(f), Stack(), Stack()
    for change in changes:
        change(ours), change(theirs)
        assert step(ours) == f(theirs)
    assert len(traces) - len(changes) == 6


def test_changes_of_structure_within_a_call_are_replayed():
    def f(counter):
        counter.sow(nnx.Intermediate, "seen", counter())
        counter.step += 1
        counter.child = Counter()
        counter.child.weight = counter.weight
        counter.count.set_metadata(tag="used")
        return counter.child

    step, counter = ag.compile(lambda c: ag.cell(f)(c)), Counter()
    step(counter)
    assert step(counter) is counter.child
    assert counter.child.weight is counter.weight
    assert (counter.seen.get_value(), counter.step, counter.count.tag) == ((1, 3), 3, "used")
    ag.compile(lambda c: delattr(c, "child"))(counter)
    assert not hasattr(counter, "child")
    assert counter() == 6


def test_shared_objects_stay_shared():
    a, b = Counter(), Counter()
    step = ag.compile(lambda first, rest: (first(), rest["b"]()))
    assert [step(a, {"b": b}), step(a, {"b": a})] == [(1, 1), (2, 3)]
    b.weight, a.itself = a.weight, a
    loss = lambda pair: pair[0]() + pair[1]()
    assert_same(ag.grad(loss)([a, b])[0]["weight"][...], jnp.float32(6))


def test_a_model_that_is_made_in_a_call_keeps_its_ties():
    @ag.compile
    def make():
        a, b = Counter(), Counter()
        b.count = a.count
        return a, b

    make()
    a, b = make()
    assert (a(), b()) == (1, 2)


def test_a_function_may_meet_its_first_module_late():
    step, counter = ag.compile(lambda f: f()), Counter()
    assert [step(lambda: 7), step(counter), step(counter), step(lambda: 7)] == [7, 1, 2, 7]


def test_a_module_or_its_method_is_the_function():
    class Outer(Counter):
        @ag.compile
        def twice(self):
            return ag.recompute(self)(1.0) + ag.cell(self.__call__)(1.0)

    counter = Outer()
    assert [counter.twice(), ag.compile(counter)(1.0), ag.grad(counter)(1.0)] == [3, 3, 4]
    assert counter.count[...] == 4


def test_vjp_sink_and_bare_variables():
    counter = Counter()
    value, pullback = ag.vjp(lambda c, x: c(x), counter, 3.0)
    of_counter, of_x = pullback(1.0)
    assert (value, of_counter["weight"][...], of_x) == (3, 3, 1)
    same, outs = ag.sink(lambda c, x: (c, c(x)), counter, jnp.ones(2))
    assert same is counter and outs.tolist() == [2, 3]
    ag.compile(lambda v: v.set_value(v[...] * 2))(counter.count)
    assert counter.count[...] == 6
    assert ag.grad(lambda state: state["weight"] * 5)(nnx.state(counter))["weight"][...] == 5


def test_flax_transforms_work_inside():
    counter = Counter()
    step = ag.compile(lambda c: nnx.grad(lambda c: nnx.jit(lambda c: c())(c))(c))
    assert [step(counter)["weight"][...] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda c: ag.compile(lambda: c())(),
        lambda c: ag.compile(lambda: ag.cell(lambda c: c())(c))(),
        lambda c: ag.compile(lambda: ag.cell(lambda c: setattr(c, "step", 5))(c))(),
        lambda c: ag.compile(lambda c: ag.recompute(lambda: c())())(c),
        lambda c: ag.compile(lambda c: c(), static_argnums=0)(c),
        lambda c: ag.sink(lambda c, x: (Counter(), c()), c, X),
        lambda c: ag.compile(lambda c: c() + "text")(c),
    ],
)
def test_an_update_that_cannot_be_kept_raises_and_changes_nothing(call):
    counter = Counter()
    with pytest.raises((errors.TraceContextError, TypeError)):
        call(counter)
    assert (counter.count[...], counter.step) == (0, 1)


def test_an_unhashable_attribute_is_named():
    counter = Counter()
    counter.tags = {"a"}
    with pytest.raises(ag.CompileError, match=r"Counter\.tags"):
        ag.compile(lambda c: c())(counter)


def test_a_compiled_function_does_not_keep_a_model_alive():
    step, counter = ag.compile(lambda c: c()), Counter()
    step(counter)
    weight = weakref.ref(counter.weight[...])
    del counter
    gc.collect()
    assert weight() is None


def test_threads_lose_no_update():
    step, counter = ag.compile(lambda c: c()), Counter()
    threads = [threading.Thread(target=lambda: [step(counter) for _ in range(100)]) for _ in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counter.count[...] == 200


@pytest.mark.parametrize("make", [np.ones, jnp.ones])
def test_a_variable_that_an_eager_gradient_writes_owns_its_buffer(make):
    def loss(x, variable, array):
        variable.set_value(array)
        return x

    variable, array = nnx.Variable(jnp.zeros(16)), make(16, np.float32)
    ag.grad(loss)(1.0, variable, array)
    if isinstance(array, np.ndarray):
        array += 1
    else:
        array.delete()
    assert isinstance(variable.get_value(), jax.Array)
    assert_allclose(variable.get_value(), 1)
