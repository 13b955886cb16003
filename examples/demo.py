"""Train a byte-level GPT from scratch within a memory budget, then let it write.

python examples/demo.py [--text FILE] [--memory-budget 48MiB]
"""

import re
import sys

import jax
import numpy as np
import training
from gpt import GPT, Weights

import anfgrad as ag

MODEL = GPT(vocab=256, length=64, width=128, layers=4, heads=4)
BATCH_SIZE = 16
PEAK_RATE = 2e-3
SAMPLE_BYTES = 400
TEMPERATURE = 0.7


@ag.compile
def next_byte(weights: Weights, window: jax.Array, position: int) -> jax.Array:
    logits = MODEL.logits(weights, window[None])[0, -1]
    return jax.random.categorical(jax.random.key(position), logits / TEMPERATURE)


def sample(weights: Weights, prompt: np.ndarray) -> str:
    """Text that continues `prompt`, which fills the model's window."""
    tokens = prompt.tolist()
    for position in range(SAMPLE_BYTES):
        tokens.append(int(next_byte(weights, np.array(tokens[position:], np.int32), position)))
    text = bytes(tokens[len(prompt) :]).decode(errors="replace")
    # A model can emit any byte, and control characters would drive the terminal.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def main(argv: list[str] | None = None) -> None:
    options = training.parser_for(__doc__, steps=600, budget="36MiB").parse_args(argv)
    tokens = np.frombuffer(training.read_text(options.text).encode(), np.uint8)
    corpus = training.Corpus(tokens, MODEL.length, BATCH_SIZE)
    optimizer = training.adamw(PEAK_RATE, options.steps)
    weights = MODEL.random_weights()
    state = optimizer.init(weights)
    size = sum(weight.size for weight in weights.values())
    print(f"Training {size:,} weights on {len(corpus.training):,} bytes. Compiling...", flush=True)

    plain_step = training.training_step(MODEL, optimizer, ag.value_and_grad)
    args = weights, state, corpus.batch(0)
    step, peak = training.compile_within(options.memory_budget, plain_step, *args)
    if options.memory_budget is not None:
        print(f"Peak memory with a budget of {options.memory_budget}: {training.mebibytes(peak)}")
        _, peak = training.compile_within(None, plain_step, *args)
    print(f"Peak memory with no budget: {training.mebibytes(peak)}")

    weights = training.train(MODEL, step, weights, state, corpus, options.steps)
    print(f"\nA sample:\n\n{sample(weights, corpus.held_out[: MODEL.length])}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # Not every terminal can show what the model writes.
    main()
