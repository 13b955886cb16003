"""Fine-tune a pretrained GPT-2 on a text file, within a memory budget.

python examples/finetune_gpt2.py --text book.txt --memory-budget 2GiB --output finetuned

The output is a model folder, which --model takes in turn. Needs the `examples` extra.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import training
from gpt import GPT, Weights
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.flax import load_file, save_file
from tokenizers import Tokenizer

import anfgrad as ag

WEIGHTS_FILE = "model.safetensors"
REQUIRED_FILES = [WEIGHTS_FILE, "config.json", "tokenizer.json"]
COPIED_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
PREFIX = "transformer."  # Some checkpoints put this before each weight's name.
# GPT implements only these values, each of which is also what a silent config means.
SUPPORTED_CONFIG = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclass
class ModelFolder:
    """A GPT-2 in the Hugging Face layout."""

    path: Path

    @classmethod
    def find(cls, name: str) -> "ModelFolder":
        """The local folder of this name, or else the model hub's."""
        path = training.path(name)
        if not path.is_dir():
            try:
                path = Path(snapshot_download(name, allow_patterns=[WEIGHTS_FILE, *COPIED_FILES]))
            except (OSError, ValueError) as error:
                sys.exit(f"{name} is not a folder, nor a model that could be downloaded: {error}")
        if missing := [file for file in REQUIRED_FILES if not (path / file).is_file()]:
            sys.exit(f"{name} is not a whole model: it has no {' and no '.join(missing)}.")
        return cls(path)

    def model(self) -> GPT:
        config = json.loads((self.path / "config.json").read_bytes())
        for key, supported in SUPPORTED_CONFIG.items():
            if config.get(key, supported) != supported:
                sys.exit(f"{self.path} has {key}={config[key]!r}; only {supported!r} is supported.")
        keys = "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "layer_norm_epsilon"
        return GPT(*(config[key] for key in keys))

    def weights(self) -> Weights:
        file = self.path / WEIGHTS_FILE
        try:
            stored = {name.removeprefix(PREFIX): array for name, array in load_file(file).items()}
        except SafetensorError as error:
            sys.exit(f"Cannot read {file}: {error}")
        shapes = self.model().shapes()
        for name, shape in shapes.items():
            if name not in stored or stored[name].shape != shape:
                sys.exit(f"{file} does not match its config: it has no {name} of shape {shape}.")
        return {name: stored[name].astype(jnp.float32) for name in shapes}

    def encode(self, text: str) -> list[int]:
        tokenizer = Tokenizer.from_file(str(self.path / "tokenizer.json")).compile()
        return tokenizer.encode(text, padding=None, truncation=None).ids

    def save_with(self, weights: Weights, output: Path) -> None:
        for file in COPIED_FILES:
            if (self.path / file).is_file():
                (output / file).write_bytes((self.path / file).read_bytes())
        named = {PREFIX + name: weight for name, weight in weights.items()}
        save_file(named, output / WEIGHTS_FILE, metadata={"format": "pt"})


def jax_peak_bytes(step: Callable[..., Any], *args: Any) -> int:
    """What `step` would take under `jax.jit`, by XLA's memory analysis. Nothing runs."""
    memory = jax.jit(step, donate_argnums=training.DONATED).lower(*args).compile().memory_analysis()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh_outputs


def main(argv: list[str] | None = None) -> None:
    parser = training.parser_for(__doc__, steps=30, budget="2GiB")
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--model", default="distilbert/distilgpt2", help=f"a folder or a hub name {default}")
    add("--output", type=training.path, default="finetuned", help=f"a folder {default}")
    add("--length", type=training.positive, default=1024, help=f"tokens in a window {default}")
    add("--batch-size", type=training.positive, default=2, help=f"windows in a step {default}")
    add("--learning-rate", type=float, default=1e-4, help=f"at its peak {default}")
    options = parser.parse_args(argv)

    text = training.read_text(options.text)
    folder = ModelFolder.find(options.model)
    model = folder.model()
    if options.length > model.length:
        sys.exit(f"--length is {options.length}, but this model reads {model.length} at most.")
    corpus = training.Corpus(folder.encode(text), options.length, options.batch_size)
    try:  # Before training, so that a bad path does not lose its result.
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {options.output}: {error.strerror}.")
    optimizer = training.adamw(options.learning_rate, options.steps)
    weights = folder.weights()
    state = optimizer.init(weights)
    print(f"Fine-tuning on {len(corpus.training):,} tokens. Compiling...", flush=True)

    args = weights, state, corpus.batch(0)
    our_step = training.training_step(model, optimizer, ag.value_and_grad)
    step, peak = training.compile_within(options.memory_budget, our_step, *args)
    jax_peak = jax_peak_bytes(training.training_step(model, optimizer, jax.value_and_grad), *args)
    print(f"Peak memory under jax.jit: {training.mebibytes(jax_peak)}")
    print(f"Peak memory under anfgrad: {training.mebibytes(peak)} ({jax_peak / peak:.1f}x less)")

    weights = training.train(model, step, weights, state, corpus, options.steps)
    folder.save_with(weights, options.output)
    print(f"Saved to {options.output}")


if __name__ == "__main__":
    main()
