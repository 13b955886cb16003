"""Seeded random training steps, compiled for devices on which tiny arrays reach every pass."""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import anfgrad as ag
from anfgrad.compiler import distribution
from anfgrad.ir.target import MatmulRates
from tests.support.dataflow_operations import KINKED, NARROW, OPERATIONS, Surroundings
from tests.support.layers import accelerator, device
from tests.support.meshes import mesh_of

WIDTH = 8
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)),
    "if_finite": optax.apply_if_finite(optax.sgd(0.1, momentum=0.9), 3),
    "multisteps": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 1),
    "trust_ratio": optax.chain(optax.scale_by_trust_ratio(eps=1.0), optax.sgd(0.1)),
}
MARKS = {
    "none": lambda fn: fn,
    "cell": ag.cell,
    "recompute": ag.recompute,
    "checkpoint": jax.checkpoint,
}
ROLES = ("data", "fsdp", "tensor")
STRATEGIES = [*[(role,) for role in (*ROLES, "fsdp", "auto")] * 3, *itertools.product(ROLES, ROLES)]
# Of a result's largest element: what float32 sums in another order may differ by.
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Step:
    operation: str
    other: int  # The second operand, among the layer's values so far. The first is the latest.
    seed: int  # Of its options.


@dataclass(frozen=True)
class Program:
    seed: int
    layers: tuple[tuple[Step, ...], ...]
    shape: tuple[int, int, int]
    weight_sets: int  # Layers share weights if they outnumber these.
    narrow: str
    float8: str
    mark: str
    optimizer: str
    donates: bool
    budget: str | float | None  # A number is a share of the peak that the step has with no budget.
    is_accelerator: bool
    traits: dict
    strategy: tuple[str, ...]  # For each axis of a mesh of four devices. Empty on one device.
    by_jax: bool = False  # Whether `jax.grad` takes the gradient.
    is_scanned: bool = False  # Whether the layers, which are then all equal, are a scan.
    is_accumulated: bool = False
    is_mapped: bool = False  # Whether the weights pass through a `tree.map` first.
    offloads: bool = False
    is_conditional: bool = False  # Whether the update is under a `cond`.

    @property
    def operations(self):
        return {step.operation for layer in self.layers for step in layer}

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        normal = lambda *shape: rng.normal(size=shape).astype(np.float32)
        weight = lambda *shape: normal(*shape) / np.float32(math.sqrt(shape[0]))
        own = [
            {"w": weight(WIDTH, WIDTH), "up": weight(WIDTH, 2 * WIDTH), "b": weight(WIDTH)}
            for _ in range(self.weight_sets)
        ]
        own = jax.tree.map(lambda *rows: np.stack(rows), *own) if self.is_scanned else own
        shared = {"down": weight(2 * WIDTH, WIDTH), "stacked": normal(len(self.layers), WIDTH)}
        ids = rng.integers(0, 2 * WIDTH + 1, self.shape[:2], np.int32)
        params = jax.device_put((own, shared))
        batch = {"x": normal(*self.shape), "ids": ids}
        return params, OPTIMIZERS[self.optimizer].init(params), batch, jax.random.key(self.seed)

    def loss(self, is_reference, params, batch, key):
        if self.is_mapped:
            params = jax.tree.map(
                lambda w: w + 0.1 * jnp.sin(w) * w.mean(-1, keepdims=True), params
            )
        own, shared = params
        bias = own["b"][0] if self.is_scanned else own[0]["b"]
        earlier = [batch["x"] + bias + 0.3 * shared["down"].at[batch["ids"]].get(mode="clip")]
        types = getattr(jnp, self.narrow), getattr(jnp, self.float8)
        mask = (np.arange(2 * WIDTH) <= batch["ids"][..., None]) * (1 + jnp.tile(bias, 2) / 4)

        def layer(x, steps, weights, i):
            at = Surroundings(weights, shared, i, batch, key, earlier, mask, *types, is_reference)
            run = functools.partial(_run, steps, at)
            if self.mark == "checkpoint" or not is_reference:
                run = MARKS[self.mark](run)
            return run(x)

        if self.is_scanned:
            trip = lambda x, row: (layer(x, self.layers[0], *row), None)
            earlier.append(lax.scan(trip, earlier[0], (own, jnp.arange(len(self.layers))))[0])
        for i, steps in enumerate(() if self.is_scanned else self.layers):
            earlier.append(layer(earlier[-1], steps, own[i % len(own)], i))
        return jnp.square(earlier[-1] - batch["x"][..., :1]).sum() / math.prod(self.shape[:2])

    def step(self, system):
        loss = functools.partial(self.loss, system is jax)
        gradient = (jax if self.by_jax else system).value_and_grad(loss)

        def accumulated(params, batch, key):
            def add(total, half):
                value, grads = gradient(params, half, key)
                return jax.tree.map(jnp.add, total, grads), value

            halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batch)
            return lax.scan(add, jax.tree.map(jnp.zeros_like, params), halves)[::-1]

        def step(params, state, batch, key):
            value, grads = (accumulated if self.is_accumulated else gradient)(params, batch, key)

            def update():
                updates, new_state = OPTIMIZERS[self.optimizer].update(grads, state, params)
                return optax.apply_updates(params, updates), new_state

            if not self.is_conditional:
                return *update(), grads, value
            return *lax.cond(batch["ids"][0, 0] > 4, update, lambda: (params, state)), grads, value

        return step


def _run(layer, at, x):
    values = [x]
    for step in layer:
        operands = values[-1], values[step.other % len(values)]
        values.append(OPERATIONS[step.operation](*operands, at, random.Random(step.seed)))
    return 0.5 * (x + values[-1])


def _random_traits(rng, is_accelerator):
    """Thresholds that tiny arrays pass, and rates at which they take as long as large ones."""
    slow = rng.choice([1, 1e4, 1e4]) * (1e3 if is_accelerator else 1)
    traits = {
        "launch_seconds": rng.choice([1e-12, 1e-12, 1e-4, 1.0]),
        "chunk_bytes": rng.choice([math.inf, 256, 1024]),
        "bucket_bytes": rng.choice([0, 600, 2**20]),
        "most_fused_sources": rng.choice([1, 3]),
        "fewest_rolled_nodes": 8,
        "fewest_shared_nodes": 4,
        "fewest_split_nodes": rng.choice([1, 1, 100]),
        "smallest_chunk_bytes": rng.choice([64, 512]),
        "fewest_fenced_elements": 2,
        "fewest_product_flops": 1,
        "fewest_copied_product_flops": 1,
        "fewest_kernel_gradient_flops": 1,
        "kernel_gradient_slice_bytes": rng.choice([512, 2**20]),
        # Whatever the plan, it runs on a CPU.
        "devices_share_threads": True,
        "misreads_negative_padding": True,
        "widens_products": True,
    }
    traits |= {"tile_bytes": traits["smallest_chunk_bytes"], "longest_masked_tile": 2}
    traits |= {"looped_kernel_seconds": 0, "smallest_offloaded_bytes": 1}
    if slow > 1:
        rates = MatmulRates(*[1e14 / slow if is_accelerator else 1e11 / slow] * 3)
        traits |= {"matmul_rates": rates, "vector_rate": rates.single / 5}
        traits |= {"bandwidth": rates.single / (100 if is_accelerator else 7)}
    return traits


def random_program(seed, on_mesh=False, often=None):
    """Half of the operations are the one named `often`, where that suits the program's types.

    With "budget" for that name, every program has one.
    """
    rng = random.Random(2 * seed + on_mesh)
    is_narrow = rng.random() < 0.25
    by_jax, is_scanned = rng.random() < 0.35, rng.random() < 0.25
    left_out = {*(KINKED if is_narrow else NARROW), *["open_loop"] * by_jax, *["skip"] * is_scanned}
    names = [name for name in OPERATIONS if name not in left_out]
    names += ["convolution"] * 3 + ["dense", "strided", "pad", "attention", "custom_rule", "masked"]
    names += [*NARROW, "narrow_product"] * 4 * is_narrow
    names += [often] * len(names) * (often in names)
    random_step = lambda: Step(rng.choice(names), rng.randrange(4), rng.randrange(2**16))
    depth, length = rng.choice(
        [(1, 2), (1, 3), (1, 4), (2, 2), (2, 2), (3, 1), (3, 2), (4, 1)] * 2 + [(9, 1)]
    )
    layers = [[random_step() for _ in range(length)]] * depth
    if depth > 1 and not is_scanned and rng.random() < 0.5:  # One layer is only nearly equal.
        i, j, other = rng.choice([0, depth - 1, depth // 2]), rng.randrange(length), random_step()
        field = rng.choice(["operation", "other", "seed", "seed"])
        layers[i] = list(layers[i])
        layers[i][j] = dataclasses.replace(layers[i][j], **{field: getattr(other, field)})
    is_accelerator = rng.random() < 0.4
    unlimited = 0 if often == "budget" else 2 if is_scanned else 9
    return Program(
        seed,
        tuple(map(tuple, layers)),
        shape=(rng.choice([4, 8, 8, 12]), rng.choice([3, 4, 5, 6]), WIDTH),
        weight_sets=depth if is_scanned else rng.choice([1, depth, depth]),
        narrow=rng.choice(["float16", "bfloat16"]),
        float8=rng.choice(["float8_e4m3fn", "float8_e5m2"]),
        mark=rng.choice(["none", "none", "none", *MARKS]),
        optimizer=rng.choice(list(OPTIMIZERS)),
        donates=rng.random() < 0.5,
        budget=rng.choice([None] * unlimited + ["min", "min", 0.85]),
        is_accelerator=is_accelerator,
        traits=_random_traits(rng, is_accelerator)
        | ({"launch_seconds": 1e-12} if is_scanned else {}),
        strategy=rng.choice(STRATEGIES) if on_mesh else (),
        by_jax=by_jax,
        is_scanned=is_scanned,
        is_accumulated=rng.random() < 0.25,
        is_mapped=rng.random() < 0.2,
        is_conditional=rng.random() < 0.2,
        offloads=rng.random() < 0.3,
    )


@contextlib.contextmanager
def _on_its_target(program):
    with (
        (accelerator if program.is_accelerator else device)(**program.traits) as target,
        mock.patch.object(distribution, "target_of", lambda _: target),
    ):
        yield


def _compiled(program, args):
    options = {"donate_argnums": (0, 1) if program.donates else (), "offload": program.offloads}
    if program.strategy:
        mesh = mesh_of(4) if len(program.strategy) == 1 else mesh_of(2, 2)
        roles = dict(zip(mesh.axis_names, program.strategy))
        options["parallel"] = ag.Parallel(mesh, roles, batch_argnums=2)
    within = lambda budget: ag.compile(program.step(ag), memory_budget=budget, **options)
    if not isinstance(program.budget, float):
        return within(program.budget)
    unlimited = within(None)
    budget = int(program.budget * unlimited.explain(*args).peak_bytes)
    step = within(budget)
    try:
        assert step.explain(*args).peak_bytes <= budget
    except ag.MemoryBudgetError:
        return within("min")
    return step


def _leaves(tree):
    return [np.asarray(x, np.float64) for x in jax.tree.leaves(tree)]


def _reference(program):
    return jax.jit(program.step(jax))(*program.arguments())


def _largest(x):
    return np.abs(x).max(initial=0)


def _worst_error(found, expected, share, rounding=None):
    """Over what is allowed: `share` of a result's size, and four times JAX's own `rounding`."""
    worst = 0.0
    for i, part in enumerate(expected):
        theirs = _leaves(part)
        # A gradient whose terms cancel has the error of those terms.
        floor = 0.03 * max(map(_largest, theirs), default=0) + 1e-30
        for j, (a, b) in enumerate(zip(_leaves(found[i]), theirs, strict=True)):
            allowed = share * max(_largest(b), floor) + (4 * rounding[i][j] if rounding else 0)
            worst = max(worst, np.nan_to_num(_largest(a - b) / allowed, nan=np.inf))
    return worst


def check(program):
    """Compare the update, the gradients and the loss with JAX's. Returns the passes that acted."""
    expected, args = _reference(program), program.arguments()
    assert all(np.isfinite(x).all() for x in _leaves(expected)), f"JAX overflows in {program}"
    with _on_its_target(program):
        step = _compiled(program, args)
        report = step.explain(*args)
        found = step(*args)
    types = lambda tree: jax.tree.map(lambda x: (x.shape, x.dtype), tree)
    assert types(found) == types(expected), program
    error = _worst_error(found, expected, TOLERANCE)
    if error > 1 and not program.operations.isdisjoint(KINKED):
        # `jax.jit` loses a maximum's gradient if two fusions round its operand differently.
        error = _worst_error(found, program.step(jax)(*program.arguments()), TOLERANCE)
    elif error > 1 and not program.operations.isdisjoint(NARROW):
        # Fusion decides which narrow values are rounded at all, so the measure is how far JAX's own
        # result is from that in float32.
        exact = _reference(dataclasses.replace(program, narrow="float32", float8="float32"))
        rounding = [
            [_largest(a - b) for a, b in zip(_leaves(ours), _leaves(theirs))]
            for ours, theirs in zip(exact, expected)
        ]
        error = _worst_error(found, expected, float(jnp.finfo(program.narrow).eps), rounding)
    assert error <= 1, f"the error is {error:.3g} times what is allowed, in {program}"
    pairs = itertools.pairwise(s for s in report.stages if s.name != "recompute.earlier_plans")
    acted = {after.name for before, after in pairs if after.graph != before.graph}
    return acted | ({"transfers"} if report.transferred_bytes else set())
