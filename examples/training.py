"""What the language-model examples share: text, batches, the step and the training loop."""

import argparse
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Protocol

import numpy as np
import optax
from tqdm import trange

import anfgrad as ag

DONATED = (0, 1)  # The weights and the optimizer's state are updated in place.
EVALUATIONS = 6
HELD_OUT_TOKENS = 4096

Weights = Any  # A pytree of arrays.


class Model(Protocol):
    @property
    def loss(self) -> Callable[..., Any]:
        """A function of the weights that train, a batch, and the frozen weights if it has any."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def path(text: str) -> Path:
    return Path(text).expanduser()


def parser_for(description: str | None, *, steps: int, budget: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--text", type=path, metavar="FILE", help="UTF-8 text (default: the Python reference)"
    )
    parser.add_argument("--steps", type=positive, default=steps, help="default: %(default)s")
    parser.add_argument(
        "--memory-budget",
        type=lambda text: None if text.lower() == "none" else text,
        default=budget,
        metavar="SIZE",
        help="the step's peak memory: a size, 'min' or 'none' (default: %(default)s)",
    )
    return parser


def add_finetuning_options(
    parser: argparse.ArgumentParser, *, model: str, output: str, length: int
) -> None:
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--model", default=model, help=f"a folder or a hub name {default}")
    add("--output", type=path, default=output, help=f"a folder {default}")
    add("--length", type=positive, default=length, help=f"tokens in a window {default}")
    add("--batch-size", type=positive, default=2, help=f"windows in a step {default}")


def read_text(file: Path | None) -> str:
    if file is None:
        return "\n".join(dict.fromkeys(topics.values()))  # Some topics stand under two names.
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {file}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{file} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.")
    if not text.strip():
        sys.exit(f"{file} is empty: there is no text to train on.")
    # macOS may store an accent apart from its letter, where tokenizers know the joined form.
    return unicodedata.normalize("NFC", text).rstrip() + "\n"


class Corpus:
    """Tokens, read in windows of `length` inputs and one more target. The end is held out."""

    def __init__(self, tokens: Any, length: int, batch_size: int) -> None:
        tokens, self.window = np.asarray(tokens, np.int32), length + 1
        if len(tokens) < 2 * self.window:
            sys.exit(
                f"The text is too short: it has {len(tokens):,} tokens, and it takes "
                f"{2 * self.window:,} to train on one window and hold out another."
            )
        cut = len(tokens) - max(len(tokens) // 10, self.window)
        self.training, self.held_out = tokens[:cut], tokens[cut:]
        self.batch_size = batch_size

    def batch(self, step: int) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(self.training, self.window)
        return windows[np.random.default_rng(step).integers(len(windows), size=self.batch_size)]

    def held_out_windows(self) -> np.ndarray:
        """Windows spread evenly over the held-out tokens, few enough to score often."""
        windows = np.lib.stride_tricks.sliding_window_view(self.held_out, self.window)
        count = max(1, min(len(self.held_out), HELD_OUT_TOKENS) // self.window)
        return windows[np.linspace(0, len(windows) - 1, count, dtype=int)]


def adamw(peak_rate: float, steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(
        peak_rate / 10, peak_rate, steps // 10, steps, peak_rate / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.99))


def training_step(
    model: Model, optimizer: optax.GradientTransformation, value_and_grad: Callable[..., Any]
) -> Callable[..., Any]:
    """The uncompiled step. `value_and_grad` is anfgrad's, or JAX's for comparison."""

    def step(
        weights: Weights, state: Any, batch: Any, *frozen: Weights
    ) -> tuple[Weights, Any, Any]:
        loss, grads = value_and_grad(model.loss)(weights, batch, *frozen)
        updates, state = optimizer.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    return step


def compile_within(
    budget: str | None, step: Callable[..., Any], *args: Any, offload: bool = False
) -> tuple[Any, int]:
    """The compiled step and its peak bytes. A budget that is refused ends the program."""
    try:
        compiled = ag.compile(step, memory_budget=budget, donate_argnums=DONATED, offload=offload)
        return compiled, compiled.explain(*args).peak_bytes
    except (ag.MemoryBudgetError, ValueError) as error:
        sys.exit(str(error))


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def train(
    model: Model,
    step: Callable[..., Any],
    weights: Weights,
    state: Any,
    corpus: Corpus,
    steps: int,
    *frozen: Weights,
) -> Weights:
    """Takes `steps` steps behind a progress bar, and prints the held-out loss along the way."""
    score = ag.compile(model.loss)

    def progress_line(done: int) -> str:
        windows = corpus.held_out_windows()
        losses = [float(score(weights, window[None], *frozen)) for window in windows]
        return f"step {done:4}  held-out loss {np.mean(losses):.3f}"

    print(progress_line(0))
    reported = {steps * (i + 1) // EVALUATIONS for i in range(EVALUATIONS)}
    with trange(1, steps + 1, unit="step", mininterval=0.5) as bar:
        for done in bar:
            weights, state, loss = step(weights, state, corpus.batch(done), *frozen)
            bar.set_postfix(loss=f"{float(loss):.3f}", refresh=False)
            if done in reported:
                bar.write(progress_line(done))
    return weights
