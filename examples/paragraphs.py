"""Train a byte-level GPT on whole paragraphs, each at its own length, with no mask in the model.

python examples/paragraphs.py [--text FILE] [--steps 400]
"""

import re
import sys
import time

import numpy as np
import training
from gpt import GPT

import anfgrad as ag

MODEL = GPT(vocab=256, length=512, width=128, layers=2, heads=4)
SIZES = [64, 128, 256, 512]
PEAK_RATE = 2e-3
HELD_OUT = 50


def paragraphs_of(text: str) -> list[np.ndarray]:
    """Each as a batch of one. A longer one than the model can read is taken in pieces."""
    found = (" ".join(part.split()).encode() for part in re.split(r"\n\s*\n", text))
    pieces = (x[i : i + SIZES[-1]] for x in found for i in range(0, len(x), SIZES[-1]))
    return [np.frombuffer(x, np.uint8).astype(np.int32)[None] for x in pieces if len(x) > 1]


def main(argv: list[str] | None = None) -> None:
    options = training.parser_for(__doc__, steps=400, budget="none").parse_args(argv)
    paragraphs, rng = paragraphs_of(training.read_text(options.text)), np.random.default_rng(0)
    if len(paragraphs) < 2:
        sys.exit("The text is too short: it takes two paragraphs, with a blank line between them.")
    rng.shuffle(paragraphs)
    cut = min(max(len(paragraphs) // 10, 1), HELD_OUT)
    held_out, paragraphs = paragraphs[:cut], paragraphs[cut:]

    optimizer = training.adamw(PEAK_RATE, options.steps)
    pad = ag.Pad({"batch": 1}, SIZES, mask=None)
    plain_step = training.training_step(MODEL, optimizer, ag.value_and_grad)
    step = ag.compile(
        plain_step, pad=pad, donate_argnums=(0, 1), memory_budget=options.memory_budget
    )
    loss = ag.compile(lambda weights, batch: MODEL.loss(weights, batch), pad=pad)
    weights = MODEL.random_weights()
    state, lengths, start = optimizer.init(weights), set(), time.monotonic()

    def report(when: str) -> None:
        mean = np.mean([loss(weights, paragraph) for paragraph in held_out])
        print(f"{when}: held-out loss {mean:.3f}", flush=True)

    report("Before")
    for i in range(options.steps):
        paragraph = paragraphs[i % len(paragraphs)]
        try:
            weights, state, _ = step(weights, state, paragraph)
        except (ag.MemoryBudgetError, ag.CompileError) as error:
            sys.exit(str(error))
        lengths.add(paragraph.shape[1])
    report(f"After {options.steps} steps and {time.monotonic() - start:.0f} s")
    sizes = set(map(pad.size_for, lengths))
    print(f"{len(sizes)} programs served {len(lengths)} lengths, up to {max(lengths)} bytes.")


if __name__ == "__main__":
    main()
