"""All that differs between JAX versions, or leans on what JAX does not promise.

`tests/ir/test_jax_compat.py` checks each fact against the JAX that is installed. The names and
parameters of array primitives are the exception: each rule reads its own, and is tested by value.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import api_util, lax
from jax.experimental import io_callback
from jax.extend import linear_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    find_top_trace,
    get_opaque_trace_state,
    jaxpr_as_fun,
    jaxprs_in_params,
    set_current_trace,
    take_current_trace,
)
from jax.extend.core.primitives import name_p, remat_p
from jax.extend.random import threefry2x32_p
from jax.extend.source_info_util import NameStack
from jax.interpreters.ad import add_jaxvals_p, zeros_like_aval

# JAX does not export these classes.
Traceback: TypeAlias = Any
EquationContext: TypeAlias = Any
Effect: TypeAlias = Hashable

Params: TypeAlias = Mapping[str, Any]

# Tracing.

with jax.core.eval_context():
    _NOT_TRACING = find_top_trace(())


def is_tracing() -> bool:
    """Whether any transform, ours or JAX's, is running the current code."""
    return find_top_trace(()) is not _NOT_TRACING


def current_trace() -> object:
    """A value that is equal only for code which runs directly under one trace."""
    return get_opaque_trace_state()


class TraceContext:
    """Stands for one value of all the settings that `jax.jit` keys its traces on."""

    def __init__(self, _: object) -> None:
        self.values = dict(jax.config.values)  # For messages. User contexts are not among them.
        self.has_mesh = not jax.sharding.get_abstract_mesh().empty


# JAX does not export that key, but its memoiser adds it to any other.
_MEMOISED = linear_util.wrap_init(
    _nothing := lambda: None, debug_info=api_util.debug_info("anfgrad", _nothing, (), {})
)
trace_context: Callable[[], TraceContext] = functools.partial(
    linear_util.cache(TraceContext), _MEMOISED
)


def is_alive(tracer: jax.core.Tracer) -> bool:
    """Whether the tracer's own trace is the running one, or encloses it."""
    trace = find_top_trace(())
    while trace is not None and getattr(trace, "intercepted", trace) is not tracer._trace:
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


@contextlib.contextmanager
def intercepting_custom_calls(
    is_wanted: Callable[[], bool], handle: Callable[..., Sequence[jax.Array]]
) -> Iterator[None]:
    """In the running trace, `handle(call, operands)` takes the place of each wanted custom call.

    `call(*operands)` makes the original one, in any trace, and may be used once.
    """
    with take_current_trace() as trace, set_current_trace(_Interceptor(trace, is_wanted, handle)):
        yield


class _Interceptor:
    """JAX hands a custom call to a method of the trace, with its operands last."""

    def __init__(
        self, trace: Any, is_wanted: Callable[[], bool], handle: Callable[..., Any]
    ) -> None:
        self.intercepted, self._is_wanted, self._handle = trace, is_wanted, handle

    def __getattr__(self, name: str) -> Any:
        is_custom = name in ("process_custom_jvp_call", "process_custom_vjp_call")
        if is_custom and self._is_wanted():
            return functools.partial(self._intercept, name)
        if name == "process_primitive":
            return self._process_primitive
        return getattr(self.intercepted, name)

    def _process_primitive(self, primitive: Primitive, operands: Any, params: Params) -> Any:
        """Under `jax_custom_vjp3`, a custom call arrives as any other primitive does."""
        if _kind(params) not in _HI_CUSTOM or not self._is_wanted():
            return self.intercepted.process_primitive(primitive, operands, params)
        # From JAX 0.11, what the function closes over comes first, and may not be differentiated.
        has_closure = hasattr(jax.stages.Traced, "with_consts_as_arg")
        count = len(jax.tree.leaves(params["_prim"].in_avals[0])) if has_closure else 0
        with set_current_trace(self.intercepted):
            return self._handle(
                lambda *args: bind(primitive, params, (*operands[:count], *args)), operands[count:]
            )

    def _intercept(self, method: str, *arguments: Any, **options: Any) -> Any:
        def call(*operands: jax.Array) -> Any:
            with take_current_trace() as trace:
                return list(getattr(trace, method)(*arguments[:-1], operands, **options))

        with set_current_trace(self.intercepted):
            return self._handle(call, arguments[-1])


# For the call path, where `jax.typeof` would be too slow.
type_and_placement = operator.attrgetter("aval", "sharding", "committed")


def is_single_device(sharding: jax.sharding.Sharding) -> bool:
    if hasattr(jax.sharding, "is_single_device_sharding"):  # JAX 0.12 deprecates the class.
        return bool(jax.sharding.is_single_device_sharding(sharding))
    return isinstance(sharding, jax.sharding.SingleDeviceSharding)


def add_cotangents(a: jax.Array, b: jax.Array) -> jax.Array:
    """The `add_any` primitive, which tells a sum of cotangents from the user's own `add`."""
    return add_jaxvals_p.bind(a, b)  # type: ignore[no-any-return]


def zeros_of(type: Any) -> jax.Array:
    """Zeros with all of the type: its weakness, its sharding and its manual axes."""
    return zeros_like_aval(type)


# Equations and their programs.

JIT, CHECKPOINT = "jit", "remat2"
PLAIN_CALLS = ("closed_call", "eval_jaxpr")  # JAX 0.11 renames it.
SHARD_MAP, PURE_CALLBACK = "shard_map", "pure_callback"
CUDNN_ATTENTION = ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")
CUSTOM_JVP, CUSTOM_VJP = "custom_jvp_call", "custom_vjp_call"
HI_PRIMITIVE = "call_hi_primitive"
# These stay opaque in our IR, though each holds a program that may have loops and barriers.
WITH_A_PROGRAM = frozenset({SHARD_MAP, "custom_linear_solve", HI_PRIMITIVE})
DEBUG_CALLBACKS = frozenset({"debug_print", "debug_callback"})
CALLBACKS = DEBUG_CALLBACKS | {"io_callback", PURE_CALLBACK}
# These give another result on every run, though JAX lists no effect for them.
UNREPEATABLE = frozenset({"rng_uniform"})


def opened(program: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants. Which parameters are closed differs by primitive and version."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    return jaxpr, getattr(program, "consts", ())


def defining_file(program: ClosedJaxpr) -> str:
    """The file of the function that was traced."""
    return program.jaxpr.debug_info.func_filename or "<string>"


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:  # From JAX 0.11.
        consts, carries, _ = map(len, params["ft_in"].unpack())
        return consts, carries
    return params["num_consts"], params["num_carry"]


def barred_operands(params: Params, count: int) -> Sequence[bool]:
    """Which operands of a differentiated checkpoint pass through an optimization barrier."""
    flags = params["prevent_cse"]
    return [flags] * count if isinstance(flags, bool) else flags


def bind(primitive: Primitive, params: Params, args: Iterable[Any]) -> list[Any]:
    """Apply a primitive with the parameters that an equation of it has."""
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def result_types(primitive: Primitive, params: Params, types: Iterable[Any]) -> list[Any]:
    results, _ = primitive.abstract_eval(*types, **params)
    return list(results) if primitive.multiple_results else [results]


def with_weakness(value: jax.Array, is_weak: bool) -> jax.Array:
    return lax.convert_element_type_p.bind(  # type: ignore[no-any-return]
        value, new_dtype=jax.typeof(value).dtype, weak_type=is_weak, sharding=None
    )


def cache_anchor() -> Jaxpr:
    """A parameter that makes JAX forget an equation's other parameters once it is dropped.

    JAX caches result types by a primitive's parameters, and so would keep them alive. It evicts an
    entry when a jaxpr among them dies.
    """
    return _empty_jaxpr().replace()  # type: ignore[no-any-return]


@functools.cache
def _empty_jaxpr() -> Jaxpr:
    return jax.make_jaxpr(lambda: None)().jaxpr


# JAX's coming defaults: `jax_scan3`, `jax_remat3`, `jax_custom_vjp3` and `jax_custom_jvp3`. Under
# them a loop, a checkpoint or a custom call is one `HI_PRIMITIVE`, whose parameter is an object of
# a class that JAX does not export.

CARRYLESS_SCAN = "scan3"
_HI_CUSTOM = {"CustomJVPTraced": CUSTOM_JVP, "CustomVJPTraced": CUSTOM_VJP}
_HI_NAMES = {**_HI_CUSTOM, "Scan3": CARRYLESS_SCAN}
# Only these objects set a flag for one thread.
_scan3: Any = jax.config._value_holders["jax_scan3"]
_custom_vjp3: Any = jax.config._value_holders["jax_custom_vjp3"]


def _unmapped(params: Params) -> Any:
    """The hi primitive, if any. Before JAX 0.12, `vmap` wraps a custom call in another."""
    hi = inner = params.get("_prim")
    while _class_name(inner) == "VmapOf":
        inner = inner.params["prim"]  # type: ignore[union-attr]
    return inner if _class_name(inner) in _HI_CUSTOM else hi


def _class_name(hi: object) -> str:
    """Empty for a user's own class."""
    return type(hi).__name__ if type(hi).__module__.startswith("jax.") else ""


def _kind(params: Params) -> str:
    return _class_name(_unmapped(params))


@contextlib.contextmanager
def classic_forms() -> Iterator[None]:
    """Within this, `lax.scan` and `jax.nn.softmax` trace as they do by default in JAX 0.10.

    The loop of `jax_scan3` has no gradient and no `vmap`, hides its effects, and ignores `reverse`.
    The custom rule that JAX 0.12 gives a softmax is the plain derivative, and hides an attention.
    """
    with _scan3(False), jax.softmax_custom_jvp(False):
        yield


def custom_vjp(function: Callable[..., Any]) -> "jax.custom_vjp[Any]":
    """Before JAX 0.12, one made under `jax_custom_vjp3` fails with symbolic zeros in `jax.jvp`."""
    with _custom_vjp3(False):
        return jax.custom_vjp(function)


def name_of(primitive: Primitive, params: Params) -> str:
    """The primitive's name, or what a hi primitive's would be without the flags."""
    return _HI_NAMES.get(_kind(params), primitive.name)


def in_classic_form(eqn: JaxprEqn) -> JaxprEqn:
    """A checkpoint, or a name for one's policy, as it is without `jax_remat3`."""
    if eqn.primitive.name != HI_PRIMITIVE:
        return eqn
    kind, hi = _kind(eqn.params), eqn.params["_prim"]
    if kind in ("CheckpointName", "CheckpointNameFwd"):
        return eqn.replace(primitive=name_p, params={"name": hi.name})
    if kind == "RematTraced":
        # In a backward pass, its barrier is an equation of its own.
        params = {"jaxpr": hi.jaxpr, "policy": hi.policy, "prevent_cse": False}
        params["differentiated"] = is_rematerialised(eqn.source_info.name_stack)
        return eqn.replace(primitive=remat_p, params=params)
    return eqn


def opens_a_recomputation(eqn: JaxprEqn, following: JaxprEqn | None) -> bool:
    """Whether this is the barrier that a checkpoint puts in a backward pass under `jax_remat3`."""
    return (
        eqn.primitive.name == "optimization_barrier"
        and following is not None
        and is_rematerialised(following.source_info.name_stack)
        and not is_rematerialised(eqn.source_info.name_stack)
    )


def programs_in(params: Params) -> Iterator[Jaxpr]:
    if (kind := _kind(params)) in _HI_CUSTOM:
        return jaxprs_in_params({"body": custom_body(params)})
    return jaxprs_in_params(params["_prim"].params if kind else params)


def custom_body(params: Params) -> ClosedJaxpr:
    """The trace of a function that has a custom derivative."""
    body = _unmapped(params).traced.jaxpr if "_prim" in params else params["call_jaxpr"]
    return body  # type: ignore[no-any-return]


def custom_program(eqn: JaxprEqn) -> ClosedJaxpr:
    """The same, over the equation's operands: those may be mapped, or for the rule alone."""
    body, hi = custom_body(eqn.params), eqn.params.get("_prim")
    if hi is None or (hi is _unmapped(eqn.params) and len(body.in_avals) == len(eqn.invars)):
        return body
    with eqn.ctx.manager:
        expand = jax.make_jaxpr(lambda *args: hi.expand(*hi.in_tree.unflatten(args)))
        return expand(*(var.aval for var in eqn.invars))


def takes_every_cotangent(primitive: Primitive, params: Params) -> bool:
    """Whether this is a `custom_vjp` whose `bwd` gets real zeros for the unused results."""
    options = _unmapped(params).params if "_prim" in params else params
    return name_of(primitive, params) == CUSTOM_VJP and not options["symbolic_zeros"]


def has_custom_rules(function: object) -> bool:
    """Before JAX 0.12, the flags make `jax.custom_vjp(f)` an instance of another class."""
    is_flagged = type(function).__name__ in ("custom_jvp3", "custom_vjp3")
    return is_flagged or isinstance(function, jax.custom_jvp | jax.custom_vjp)


def carryless_scan(params: Params, *operands: Any) -> list[jax.Array]:
    """Runs a `CARRYLESS_SCAN` as a `lax.scan`. What it carries is in refs among the operands."""
    hi = params["_prim"]

    def body(_: None, rows: list[Any]) -> tuple[None, list[jax.Array]]:
        args = (x if row is None else row for x, row in zip(operands, rows, strict=True))
        return None, jaxpr_as_fun(hi.jaxpr)(*args)

    xs = [x if is_sliced else None for x, is_sliced in zip(operands, hi.extensives, strict=True)]
    with classic_forms():
        return lax.scan(body, None, xs, hi.length, hi.reverse, hi.unroll)[1]


# Effects. `scan`, `cond` and `while` reject an effect class that they do not know, so our nodes
# borrow those of JAX's callbacks.


def _effect_of(action: Callable[[], object]) -> Effect:
    (effect,) = jax.make_jaxpr(action)().effects
    return effect


@functools.cache
def debug_effect(*, ordered: bool) -> Effect:
    return _effect_of(lambda: jax.debug.print("", ordered=ordered))


@functools.cache
def io_effect(*, ordered: bool) -> Effect:
    return _effect_of(lambda: io_callback(print, None, ordered=ordered))


def only_names_an_axis(effect: Effect) -> bool:
    """Such an effect exists for JAX's type checker, and orders nothing."""
    return type(effect).__name__ == "NamedAxisEffect"


def is_io_under_batched_condition(error: Exception) -> bool:
    """JAX has no class for this error."""
    return "IO effect" in str(error) and "vmap" in str(error)


# Source information.


def frames(traceback: Traceback, wanted: Callable[[str], bool]) -> Iterator[tuple[CodeType, int]]:
    """The code and the line of each frame in a `wanted` file, innermost first."""
    for code, offset in zip(*traceback.raw_frames(), strict=True):
        if wanted(code.co_filename):
            yield code, traceback.code_addr2line(code, offset)


def take_scopes(stack: NameStack, names: Container[str]) -> tuple[list[str], NameStack]:
    """The scopes in `stack` that have one of these names, outermost first, and what is left."""
    found = [entry.name for entry in stack.stack if entry.name in names]
    rest = NameStack(tuple(e for e in stack.stack if e.name not in names)) if found else stack
    return found, rest


def is_transposed(stack: NameStack) -> bool | None:
    """Whether the equation is in the backward pass of JAX's outermost derivative, if in any."""
    transforms = (entry.name for entry in stack.stack if type(entry).__name__ == "Transform")
    names = [name for name in transforms if name in ("jvp", "transpose")]
    return names[0] == "transpose" if "jvp" in names else None


def is_rematerialised(stack: NameStack) -> bool:
    """Whether the equation is one that a differentiated `jax.checkpoint` runs a second time."""
    return any(entry.name == "rematted_computation" for entry in stack.stack)


# Random bits.


def hashes_positions(key_dtype: object) -> bool:
    """Whether each element of a draw is a hash of the key and of its position, and no more."""
    is_threefry = key_dtype == jax.random.key_dtype("threefry2x32")
    return bool(is_threefry and jax.threefry_partitionable.value)


def threefry_bits(keys: jax.Array, positions: jax.Array) -> jax.Array:
    """The 32 bits at each flat position of a draw. The axes of `keys` lead those of `positions`."""
    words, shape = jax.random.key_data(keys), positions.shape
    key = [lax.broadcast_in_dim(words[..., i], shape, range(keys.ndim)) for i in (0, 1)]
    return threefry_hash(key[0], key[1], positions)


def threefry_hash(first: jax.Array, second: jax.Array, positions: jax.Array) -> jax.Array:
    """The same, from the two words of each element's key."""
    high, low = threefry2x32_p.bind(first, second, jnp.zeros_like(positions), positions)
    return high ^ low  # type: ignore[no-any-return]
