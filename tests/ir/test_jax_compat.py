"""Each fact about JAX that `ir/jax_compat.py` leans on. A failure here says what has changed."""

import gc
import inspect
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh

from anfgrad.ir import jax_compat, ops
from anfgrad.ir.carrier import carry
from anfgrad.ir.types import TOKEN

X = np.ones(2, np.float32)


def equations(fn, *args):
    return jax.make_jaxpr(fn)(*args or [X]).eqns


def with_jvp(x):
    fn = jax.custom_jvp(lax.sin)
    fn.defjvps(lambda t, y, x: t)
    return fn(x)


def with_vjp(x):
    fn = jax.custom_vjp(lax.sin)
    fn.defvjp(lambda x: (x, None), lambda _, ct: (ct,))
    return fn(x)


def mapped(fn):
    mesh = Mesh(np.array(jax.devices()[:1]), ("i",))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))


def test_the_running_trace_can_be_told():
    seen = []

    def note(x):
        seen.append((jax_compat.is_tracing(), jax_compat.current_trace()))
        return x

    note(X)
    jax.jit(lambda x: note(jax.vmap(note)(note(x))))(X)
    assert [is_tracing for is_tracing, _ in seen] == [False, True, True, True]
    assert [trace == seen[1][1] for _, trace in seen] == [False, True, False, True]


def test_a_tracer_is_alive_within_its_own_trace_only():
    seen = []

    def outer(x):
        jax.make_jaxpr(seen.append)(x)
        return jax.vmap(jax.jit(lambda _: [jax_compat.is_alive(y) for y in (x, *seen)]))(x)

    assert [bool(flags[0]) for flags in jax.jit(outer)(X)] == [True, False]


def test_the_trace_context_follows_any_setting_that_jit_does():
    before = jax_compat.trace_context()
    with jax.numpy_rank_promotion("raise"):
        assert jax_compat.trace_context().values["jax_numpy_rank_promotion"] == "raise"
    with jax.log_compiles():
        assert jax_compat.trace_context() is before


@pytest.mark.parametrize("fn", [with_jvp, with_vjp, jax.vmap(with_jvp)])
def test_a_custom_call_can_be_intercepted(fn):
    def doubled(x):
        with jax_compat.intercepting_custom_calls(
            lambda: True, lambda call, xs: [2 * call(*xs)[0]]
        ):
            return fn(x)

    np.testing.assert_allclose(jax.jit(doubled)(X), 2 * np.sin(X), 1e-6)


def test_an_array_gives_its_type_and_placement():
    x = jax.device_put(X, jax.devices()[0])
    assert jax_compat.type_and_placement(x) == (jax.typeof(x), x.sharding, True)
    assert jax.typeof(jax_compat.zeros_of(jax.typeof(1.0))) is jax.typeof(1.0)


def test_the_error_for_io_under_a_batched_condition():
    def write(flag):
        return lax.cond(flag, lambda: io_callback(print, None, ordered=True), lambda: None)

    with pytest.raises(NotImplementedError) as raised:
        jax.vmap(write)(X > 0)
    assert jax_compat.is_io_under_batched_condition(raised.value)


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (jax.jit(lax.sin), {jax_compat.JIT}),
        (jax.checkpoint(lax.sin), {jax_compat.CHECKPOINT}),
        (with_jvp, {jax_compat.CUSTOM_JVP}),
        (with_vjp, {jax_compat.CUSTOM_VJP}),
        (mapped(lax.sin), {jax_compat.SHARD_MAP}),
        (lambda x: jax_compat.add_cotangents(x, x), {"add_any"}),
        (lambda x: lax.custom_linear_solve(lax.neg, x, lambda _, b: -b), jax_compat.WITH_A_PROGRAM),
        (lambda x: jax.debug.print("{}", x), jax_compat.DEBUG_CALLBACKS),
        (lambda x: jax.debug.callback(print, x), jax_compat.DEBUG_CALLBACKS),
        (lambda x: io_callback(print, None, x), jax_compat.CALLBACKS),
        (lambda x: jax.pure_callback(np.sin, x, x), {jax_compat.PURE_CALLBACK}),
        (lambda x: lax.rng_uniform(x[0], x[1], ()), jax_compat.UNREPEATABLE),
    ],
)
def test_the_names_of_primitives(fn, names):
    assert equations(fn)[-1].primitive.name in names


def test_a_program_opens_to_its_equations_and_constants():
    closed = jax.make_jaxpr(lambda x: x + X)(X)
    jaxpr, consts = jax_compat.opened(closed)
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["add"]
    assert len(jaxpr.constvars) == 1 and np.array_equal(*consts, X)
    assert jax_compat.defining_file(closed) == __file__


def test_a_scan_says_how_many_constants_and_carries_it_has():
    def loop(c, a, b, xs):
        return lax.scan(lambda carry, x: ((carry[1] * c, carry[0] + x), x), (a, b), xs)

    (scan,) = equations(loop, X, X, X, X)
    assert jax_compat.scan_counts(scan.params) == (1, 2)


@pytest.mark.parametrize("fn", [lax.sin, with_jvp, mapped(lax.sin)])
def test_an_equation_can_be_bound_again(fn):
    (eqn,) = equations(fn)
    np.testing.assert_allclose(*jax_compat.bind(eqn.primitive, eqn.params, [X]), np.sin(X), 1e-6)


def test_types_and_their_weakness():
    (eqn,) = equations(lambda x: lax.reduce_sum(x, [0]))
    (type,) = jax_compat.result_types(eqn.primitive, eqn.params, [jax.typeof(X)])
    assert type is jax.typeof(X[0])  # Types are interned.
    assert jax.typeof(jax_compat.with_weakness(jnp.asarray(X[0]), True)) is jax.typeof(1.0)


def test_a_trace_that_is_dropped_frees_the_ops_that_it_carried():
    op = ops.Print(lambda: None)
    alive = weakref.ref(op)
    jax.make_jaxpr(lambda op=op: carry(op, [None], [TOKEN]) and None)()
    del op
    gc.collect()
    assert alive() is None


def test_the_borrowed_effects_are_distinct_and_may_be_in_a_loop():
    kinds = jax_compat.debug_effect, jax_compat.io_effect
    assert len({effect(ordered=ordered) for effect in kinds for ordered in (True, False)}) == 4

    def body(x, _):
        carry(ops.Print(print), [None], [TOKEN])
        return x, None

    (scan,) = equations(lambda x: lax.scan(body, x, length=2))
    assert set(scan.effects) == {jax_compat.debug_effect(ordered=True)}


def test_a_collective_has_no_effect_but_the_name_of_its_axis():
    (effect,) = jax.make_jaxpr(lambda: lax.axis_index("i"), axis_env=[("i", 2)])().eqns[0].effects
    assert jax_compat.only_names_an_axis(effect)
    assert not jax_compat.only_names_an_axis(jax_compat.io_effect(ordered=True))


def test_an_equation_has_its_frames():
    line, (eqn,) = inspect.currentframe().f_lineno, equations(lambda x: lax.sin(x))
    code, found = next(jax_compat.frames(eqn.source_info.traceback, __file__.__eq__))
    assert (code.co_name, found) == ("<lambda>", line)


def test_scopes_and_transforms_are_told_apart():
    def loss(x):
        with jax.named_scope("transpose"), jax.named_scope("ours"):
            return lax.sin(x)

    first, *_, last = (e.source_info.name_stack for e in equations(jax.grad(loss), X[0]))
    assert (jax_compat.is_transposed(first), jax_compat.is_transposed(last)) == (False, True)
    found, rest = jax_compat.take_scopes(first, {"ours"})
    assert (found, str(rest)) == (["ours"], "jvp(transpose)")


def test_only_the_outermost_derivative_counts():
    def passes(fn):
        stacks = (eqn.source_info.name_stack for eqn in jax.make_jaxpr(fn)(1.0).eqns)
        return [key for key, _ in itertools.groupby(map(jax_compat.is_transposed, stacks))]

    assert passes(lax.sin) == [None]
    assert passes(jax.grad(jax.grad(lambda x: lax.sin(x * x)))) == [False, True]


@pytest.mark.parametrize("prevent_cse", [False, True])
def test_a_differentiated_checkpoint_has_its_barrier_and_names_what_it_repeats(prevent_cse):
    slope = jax.grad(jax.checkpoint(lax.sin, prevent_cse=prevent_cse))
    (eqn,) = (
        eqn
        for eqn in jax.make_jaxpr(slope)(1.0).eqns
        if eqn.primitive.name == jax_compat.CHECKPOINT
    )
    has_barrier = "optimization_barrier" in jax.jit(slope).lower(1.0).as_text()
    assert set(jax_compat.barred_operands(eqn.params, len(eqn.invars))) == {has_barrier}
    inner = jax_compat.opened(eqn.params["jaxpr"])[0].eqns
    assert [jax_compat.is_rematerialised(x.source_info.name_stack) for x in inner] == [True, False]


def test_random_bits_are_a_hash_of_the_key_and_the_position():
    keys, positions = jax.random.split(jax.random.key(3)), jnp.arange(15, dtype=np.uint32)
    expected = jax.vmap(lambda key: jax.random.bits(key, (3, 5)))(keys).reshape(2, 15)
    assert jax_compat.hashes_positions(keys.dtype)
    np.testing.assert_array_equal(
        jax_compat.threefry_bits(keys, jnp.stack([positions] * 2)), expected
    )
    assert not jax_compat.hashes_positions(jax.random.key(0, impl="rbg").dtype)
