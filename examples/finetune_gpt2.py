"""Fine-tune a pretrained GPT-2 on a text file, within a memory budget.

python examples/finetune_gpt2.py --text book.txt --memory-budget 2GiB --output finetuned

The output is a model folder, which --model takes in turn. Needs the `examples` extra.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import training
from gpt import GPT, Weights
from model_folder import CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE, Folder, make_output
from model_folder import COPIED_FILES as COPIED_FILES

import anfgrad as ag

REQUIRED_FILES = [WEIGHTS_FILE, CONFIG_FILE, TOKENIZER_FILE]
PREFIX = "transformer."  # Some checkpoints put this before each weight's name.
# GPT implements only these values, each of which is also what a silent config means.
SUPPORTED_CONFIG = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class ModelFolder(Folder):
    """A GPT-2 in the Hugging Face layout."""

    def model(self) -> GPT:
        config = self.config()
        for key, supported in SUPPORTED_CONFIG.items():
            if config.get(key, supported) != supported:
                sys.exit(f"{self.path} has {key}={config[key]!r}; only {supported!r} is supported.")
        keys = "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "layer_norm_epsilon"
        return GPT(*(config[key] for key in keys))

    def weights(self) -> Weights:
        shapes = self.model().shapes()
        tensors = self.tensors(lambda name: name.removeprefix(PREFIX) in shapes)
        stored = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
        for name, shape in shapes.items():
            if name not in stored or stored[name].shape != shape:
                sys.exit(
                    f"{self.path} does not match its config: it has no {name} of shape {shape}."
                )
        return {name: jnp.array(stored[name], jnp.float32) for name in shapes}

    def save_with(self, weights: Weights, output: Path) -> None:
        self.save({PREFIX + name: weight for name, weight in weights.items()}, output)


def jax_peak_bytes(step: Callable[..., Any], *args: Any) -> int:
    """What `step` would take under `jax.jit`, by XLA's memory analysis. Nothing runs."""
    memory = jax.jit(step, donate_argnums=training.DONATED).lower(*args).compile().memory_analysis()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh_outputs


def main(argv: list[str] | None = None) -> None:
    parser = training.parser_for(__doc__, steps=30, budget="2GiB")
    training.add_finetuning_options(
        parser, model="distilbert/distilgpt2", output="finetuned", length=1024
    )
    parser.add_argument(
        "--learning-rate", type=float, default=1e-4, help="at its peak (default: %(default)s)"
    )
    options = parser.parse_args(argv)

    text = training.read_text(options.text)
    folder = ModelFolder.find(options.model)
    model = folder.model()
    if options.length > model.length:
        sys.exit(f"--length is {options.length}, but this model reads {model.length} at most.")
    corpus = training.Corpus(folder.encode(text), options.length, options.batch_size)
    make_output(options.output)
    optimizer = training.adamw(options.learning_rate, options.steps)
    weights = folder.weights()
    state = optimizer.init(weights)
    print(f"Fine-tuning on {len(corpus.training):,} tokens. Compiling...", flush=True)

    args = weights, state, corpus.batch(0)
    our_step = training.training_step(model, optimizer, ag.value_and_grad)
    step, peak = training.compile_within(options.memory_budget, our_step, *args)
    jax_peak = jax_peak_bytes(training.training_step(model, optimizer, jax.value_and_grad), *args)
    print(f"Peak memory under jax.jit: {training.mebibytes(jax_peak)}")
    print(f"Peak memory under anfgrad: {training.mebibytes(peak)} ({peak / jax_peak:.0%} of that)")

    weights = training.train(model, step, weights, state, corpus, options.steps)
    folder.save_with(weights, options.output)
    print(f"Saved to {options.output}")


if __name__ == "__main__":
    main()
