"""Trains a Flax NNX convolutional net, with BatchNorm and Dropout, on scikit-learn's digits."""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import anfgrad as ag

STEPS, BATCH = 400, 64


class ConvNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 32, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.second(nnx.relu(self.norm(self.first(images)))))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def loss(model: ConvNet, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@ag.compile(donate_argnames=("model", "optimizer"))
def train_step(model: ConvNet, optimizer: nnx.Optimizer, *batch: jax.Array) -> jax.Array:
    value, grads = ag.value_and_grad(loss)(model, *batch)
    optimizer.update(model, grads)
    return value


@ag.compile
def accuracy(model: ConvNet, images: jax.Array, labels: jax.Array) -> jax.Array:
    return (model(images).argmax(-1) == labels).mean()


def main() -> float:
    digits = load_digits()
    pixels = (digits.images[..., None] / 16).astype(np.float32)
    images, held_images, labels, held_labels = train_test_split(
        pixels, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    model = ConvNet(nnx.Rngs(0))
    transform = optax.adamw(optax.cosine_decay_schedule(1e-2, STEPS))
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    batches = np.random.default_rng(0).integers(len(images), size=(STEPS, BATCH))
    for step, rows in enumerate(batches, start=1):
        value = train_step(model, optimizer, images[rows], labels[rows])
        if step % 100 == 0:
            print(f"step {step}: loss {value:.4f}")
    model.eval()
    held_out = float(accuracy(model, held_images, held_labels))
    print(f"accuracy on {len(held_labels)} held-out digits: {held_out:.1%}")
    return held_out


if __name__ == "__main__":
    main()
