"""Fine-tune a pretrained Llama, Mistral or Qwen2 on a text file, within a memory budget.

python examples/finetune_llama.py --text book.txt --memory-budget 3GiB
python examples/finetune_llama.py --text book.txt --memory-budget 1GiB --lora-rank 8
python examples/finetune_llama.py --target h100
python examples/finetune_llama.py --text book.txt --offload

The output is a model folder, which transformers opens and --model takes in turn. Needs the
`examples` extra.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
import training
from jax.typing import DTypeLike
from llama_config import Config, Unsupported
from llama_folder import LlamaFolder
from model_folder import make_output

import anfgrad as ag

LEARNING_RATE, LORA_LEARNING_RATE = 1e-4, 1e-3


def compute_dtype(device: str) -> DTypeLike:
    return jnp.float32 if device.strip().lower() == "cpu" else jnp.bfloat16


def step_from_shapes(
    config: dict[str, Any],
    batch_size: int,
    length: int,
    *,
    dtype: DTypeLike = jnp.bfloat16,
    lora_rank: int | None = None,
    value_and_grad: Callable[..., Any] = ag.value_and_grad,
    wrap_layer: llama.Wrapper = llama.unwrapped,
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The uncompiled step for the content of a config.json, and the shapes of its arguments.

    For comparison with JAX, pass `jax.value_and_grad`, and `jax.checkpoint` as the wrapper.
    """
    model, weights, frozen = llama.from_shapes(
        Config.from_dict(config), dtype, lora_rank, wrap_layer
    )
    optimizer = training.adamw(LEARNING_RATE, steps=100)  # The schedule has no say in the plan.
    batch = jax.ShapeDtypeStruct((batch_size, length + 1), jnp.int32)
    args = weights, jax.eval_shape(optimizer.init, weights), batch, frozen
    return training.training_step(model, optimizer, value_and_grad), args


def print_plan(config: dict[str, Any], options: argparse.Namespace) -> None:
    step, args = step_from_shapes(
        config,
        options.batch_size,
        options.length,
        dtype=compute_dtype(options.target),
        lora_rank=options.lora_rank,
    )
    try:
        compiled = ag.compile(
            step,
            target=options.target,
            memory_budget=options.memory_budget,
            donate_argnums=training.DONATED,
            offload=options.offload,
        )
        print(compiled.explain(*args))
    except (ag.CompileError, ag.MemoryBudgetError, ValueError) as error:
        sys.exit(str(error))


def placed_shape(like: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def finetune(config: Config, options: argparse.Namespace) -> None:
    text = training.read_text(options.text)
    folder = LlamaFolder.find(options.model)
    tokens = folder.encode(text)
    corpus = training.Corpus(tokens, options.length, options.batch_size)
    if max(tokens) >= config.vocab:
        sys.exit(f"The tokenizer gives token {max(tokens)}, but vocab_size is {config.vocab}.")
    dtype = compute_dtype(jax.default_backend())
    model, *shapes = llama.from_shapes(config, dtype, options.lora_rank)
    rate = options.learning_rate
    if rate is None:
        rate = LORA_LEARNING_RATE if options.lora_rank else LEARNING_RATE
    optimizer = training.adamw(rate, options.steps)
    plain_step = training.training_step(model, optimizer, ag.value_and_grad)
    state = jax.eval_shape(optimizer.init, shapes[0])
    if options.offload:  # The model may not fit on the device, so each array starts in its place.
        args = shapes[0], state, corpus.batch(0), shapes[1]
        step, _ = training.compile_within(options.memory_budget, plain_step, *args, offload=True)
        places = step.explain(*args).in_shardings
        shapes[0], state, _, shapes[1] = jax.tree.map(placed_shape, args, places)
    weights, frozen = folder.load(*shapes)
    make_output(options.output)
    # AdamW's state starts at zero.
    state = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), state)
    size = sum(weight.size for weight in jax.tree.leaves(weights))
    print(f"Training {size:,} weights on {len(corpus.training):,} tokens. Compiling...", flush=True)

    args = weights, state, corpus.batch(0), frozen
    step, peak = training.compile_within(
        options.memory_budget, plain_step, *args, offload=options.offload
    )
    print(f"Peak memory: {training.mebibytes(peak)}")
    if options.offload:
        print(f"On the host: {training.mebibytes(step.explain(*args).host_bytes)}")

    weights = training.train(model, step, weights, state, corpus, options.steps, frozen)
    folder.save_with(weights, frozen, options.output)
    print(f"Saved to {options.output}")


def main(argv: list[str] | None = None) -> None:
    # No one size suits models from millions of weights to billions, so there is no default budget.
    parser = training.parser_for(__doc__, steps=30, budget="none")
    training.add_finetuning_options(
        parser, model="HuggingFaceTB/SmolLM2-135M-Instruct", output="finetuned-llama", length=512
    )
    add = parser.add_argument
    rates = f"{LEARNING_RATE}, or {LORA_LEARNING_RATE} for adapters"
    add("--learning-rate", type=float, help=f"at its peak (default: {rates})")
    add("--lora-rank", type=training.positive, help="train only adapters of this rank")
    add("--offload", action="store_true", help="keep in the host's memory what does not fit")
    add("--target", metavar="DEVICE", help="print the plan for a device, such as h100, and stop")
    options = parser.parse_args(argv)

    # The config comes first, so that a model is refused before its weights are downloaded.
    content = LlamaFolder.find(options.model, config_only=True).config()
    try:
        config = Config.from_dict(content)
        config.check_length(options.length)
    except Unsupported as error:
        sys.exit(f"Cannot fine-tune {options.model}: {error}.")
    if options.target is None:
        finetune(config, options)
    else:
        print_plan(content, options)


if __name__ == "__main__":
    main()
