"""Products and convolutions that are spelled anew for the CPU keep their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anfgrad as ag
from tests.support.gradient_check import random_array
from tests.support.layers import assert_close

SIZES = dict(zip("bhqkde", (4, 2, 48, 40, 64, 56)))


def nodes_after(fn, args, name):
    graph = ag.compile(fn).explain(*args).stages[-1].graph
    return [n for g in graph.walk() for n in g.nodes if n.op.name == name]


def check_value_and_gradients(fn, *args):
    weights = random_array(*jax.eval_shape(fn, *args).shape, dtype=np.float32, seed=1)

    def results(grad):
        return lambda *args: (fn(*args), grad(lambda *a: (fn(*a) * weights).sum(), (0, 1))(*args))

    found, expected = ag.compile(results(ag.grad))(*args), jax.jit(results(jax.grad))(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max())


@pytest.mark.parametrize(
    "spec",
    ["bqd,bqe->de", "bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", "dqhb,kbdh->khqb", "qdbh,hedb->eq"],
)
def test_a_product_becomes_one_of_matrices(spec):
    fn = lambda x, y: jnp.einsum(spec, x, y)
    shapes = [[SIZES[axis] for axis in side] for side in spec.split("->")[0].split(",")]
    args = [random_array(*shape, dtype=np.float32) for shape in shapes]
    (product,) = nodes_after(fn, args, "dot_general")
    (summed, _), (batch, _) = product.op.params["dimension_numbers"]
    assert len(summed) == 1 and all(x.type.ndim == len(batch) + 2 for x in product.inputs)
    check_value_and_gradients(fn, *args)


@pytest.mark.parametrize(
    ("layout", "image", "kernel", "strides", "padding"),
    [
        (("NHWC", "HWIO", "NHWC"), (22, 24, 20, 16), (3, 3, 16, 12), (1, 1), "SAME"),
        (("NHWC", "HWIO", "NHWC"), (22, 24, 21, 32), (3, 3, 32, 12), (2, 2), "SAME"),
        (("NCHW", "OIHW", "NCHW"), (7, 24, 20, 28), (32, 24, 2, 5), (1, 2), "VALID"),
        (("HWCN", "IHWO", "WNCH"), (20, 28, 24, 7), (24, 4, 1, 48), (2, 1), [(3, -1), (0, 2)]),
    ],
)
def test_a_kernel_gradient_becomes_a_product(layout, image, kernel, strides, padding):
    fn = lambda x, w: lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout)
    args = [random_array(*shape, dtype=np.float32) for shape in (image, kernel)]
    assert nodes_after(jax.grad(lambda x, w: fn(x, w).sum(), 1), args, "dot_general")
    check_value_and_gradients(fn, *args)


def test_a_convolution_in_a_loop_gets_its_features_last():
    def fn(xs, w):
        grouped = lambda x: lax.conv_general_dilated(x, w, [2], "SAME", None, [3], None, 2)
        return lax.map(grouped, xs)

    args = [random_array(*shape, dtype=np.float32) for shape in [(2, 3, 4, 15), (6, 2, 3)]]
    (convolution,) = nodes_after(fn, args, "conv_general_dilated")
    assert convolution.op.params["dimension_numbers"].lhs_spec == (0, 2, 1)
    check_value_and_gradients(fn, *args)


def test_the_peak_counts_a_convolution_s_padded_copy():
    fn = lambda x, w: lax.conv_general_dilated(
        x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    x, w = (random_array(*shape, dtype=np.float32) for shape in [(8, 16, 16, 4), (3, 3, 4, 4)])
    analysis = jax.jit(fn).lower(x, w).compile().memory_analysis()
    in_and_out = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    assert ag.compile(fn).explain(x, w).peak_bytes >= in_and_out + x.nbytes


@pytest.mark.parametrize("layout", [("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")])
@pytest.mark.parametrize(
    ("padding", "dilation"),
    [
        ([(0, 0), (-3, 1)], (1, 1)),
        ([(-1, 2), (1, -1)], (1, 1)),
        ([(4, 0), (0, 0)], (1, 1)),  # Only the image's gradient has negative padding.
        ([(-3, 1), (-1, 1)], (2, 1)),
        ([(-16, 6), (-1, 1)], (2, 1)),  # The whole image is cropped away.
    ],
)
def test_a_convolution_with_negative_padding_in_a_loop(layout, padding, dilation):
    edges = dict(zip("HW", [(*pair, n - 1) for pair, n in zip(padding, dilation)]))

    def padded_by_itself(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), padding, dilation, None, layout)

    def padded_first(x, w):
        x = lax.pad(x, 0.0, [edges.get(axis, (0, 0, 0)) for axis in layout[0]])
        return lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, layout)

    def results(grad, fn):
        return grad(lambda xs, w: lax.map(lambda x: jnp.cos(fn(x, w) / 8), xs).sum(), (0, 1))

    shapes = (2, 2, 8, 8, 8), [3 if axis in "HW" else 8 for axis in layout[1]]
    args = [random_array(*shape, dtype=np.float32) for shape in shapes]
    found = ag.compile(results(ag.value_and_grad, padded_by_itself))(*args)
    assert_close(found, jax.jit(results(jax.value_and_grad, padded_first))(*args))


def test_cropping_a_dilated_image_does_not_abort_xla():
    def loss(x, w):
        options = (2, 1), [(-1, 3), (-2, 0)], (1, 2), (2, 1), ("NHWC", "OIHW", "NHWC")
        return jnp.sin(lax.conv_general_dilated(x, w, *options)).sum()

    args = [random_array(*shape, dtype=np.float32) for shape in [(8, 3, 4, 2), (2, 2, 3, 2)]]
    assert_close(ag.compile(ag.grad(loss, (0, 1)))(*args), jax.grad(loss, (0, 1))(*args))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_random_bits_are_jax_s_own_with_no_loop(dtype):
    draw = jax.vmap(lambda key: jax.random.bits(key, (33, 17), dtype))
    keys, step = jax.random.split(jax.random.key(7), 3), ag.compile(draw)
    np.testing.assert_array_equal(step(keys), draw(keys))
    assert " while(" not in step.explain(keys).launches[0].as_text()
