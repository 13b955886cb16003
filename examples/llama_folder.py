"""Between a Llama-family checkpoint's tensors and the weights of the NNX model."""

import json
import sys
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map
from llama import Weights
from model_folder import CONFIG_FILE, COPIED_FILES, INDEX_FILE, WEIGHTS_FILE, Folder, Tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DERIVED = ".rotary_emb.inv_freq"  # Older checkpoints store this, which follows from the config.

Place = tuple[Any, ...]  # The attributes and indices that lead from the model to a weight.


def leaves(*trees: Weights) -> dict[Place, Any]:
    return {place: leaf for tree in trees for place, leaf in flatten_dict(tree).items()}


def stored_name(place: Place) -> str:
    *module, leaf = map(str, place)
    root = [] if module == ["lm_head"] else ["model"]
    return ".".join([*root, *module, "bias" if leaf == "bias" else "weight"])


def turned(place: Place, array: np.ndarray) -> np.ndarray:
    """Flax's kernels are the transposes of PyTorch's."""
    return array.T if place[-1] == "kernel" else array


def first_of(names: set[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class LlamaFolder(Folder):
    copied_files: ClassVar[list[str]] = [
        *COPIED_FILES,
        "added_tokens.json",
        "chat_template.jinja",
        "merges.txt",
        "special_tokens_map.json",
        "tokenizer.model",
        "vocab.json",
    ]

    def checked_tensors(self, *trees: Weights) -> Tensors:
        """The stored tensors, which must be exactly those of the model with these weights."""
        shapes = {
            stored_name(place): leaf.shape[::-1] if place[-1] == "kernel" else leaf.shape
            for place, leaf in leaves(*trees).items()
            if "lora" not in place
        }
        stored = self.tensors(lambda name: not name.endswith(DERIVED))
        mismatch = f"{self.path} does not match its config"
        if missing := shapes.keys() - stored.keys():
            sys.exit(f"{mismatch}: it has no {first_of(missing)}.")
        # Some checkpoints store a tied head as a second copy.
        tied_head = stored.pop(HEAD, None) if HEAD not in shapes else None
        if tied_head is not None and not np.array_equal(tied_head, stored[EMBEDDING]):
            sys.exit(f"{mismatch}: tie_word_embeddings is set, but {HEAD} is not {EMBEDDING}.")
        if extra := stored.keys() - shapes.keys():
            sys.exit(f"{mismatch}: the model has no place for {first_of(extra)}.")
        for name, shape in shapes.items():
            if stored[name].shape != shape:
                sys.exit(f"{mismatch}: {name} has shape {stored[name].shape}, and not {shape}.")
        return stored

    def load(self, weights: Weights, frozen: Weights) -> tuple[Weights, Weights]:
        """Fills in these shapes, wherever their shardings say. Adapters start by adding nothing."""
        stored, rng = self.checked_tensors(weights, frozen), np.random.default_rng(0)

        def filled(place: Place, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            if place[-1] == "lora_a":
                value = rng.normal(0, leaf.shape[0] ** -0.5, leaf.shape)
            elif place[-1] == "lora_b":
                value = np.zeros(leaf.shape)
            else:
                value = turned(place, stored.pop(stored_name(place)))
            return jax.device_put(value.astype(leaf.dtype), leaf.sharding)

        return path_aware_map(filled, weights), path_aware_map(filled, frozen)

    def save_with(self, weights: Weights, frozen: Weights, output: Path) -> None:
        """Writes one float32 file, with any adapters merged into their matrices."""
        trained = leaves(jax.device_get(weights))
        # Frozen weights are read again, since the step's copies may be rounded to bfloat16.
        tensors = self.checked_tensors(frozen) if frozen else {}
        tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        for place, value in trained.items():
            if place[-1] == "lora_a":
                change = value @ trained[(*place[:-1], "lora_b")]
                tensors[stored_name((*place[:-2], "kernel"))] += change.T
            elif place[-1] != "lora_b":
                tensors[stored_name(place)] = turned(place, value)
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            sys.exit("The weights are not finite, so nothing is saved. Lower --learning-rate.")

        # An earlier model's shards or chat template would be taken for this one's.
        stale = {INDEX_FILE, *Folder(output).shards()} - {WEIGHTS_FILE}
        stale |= {file for file in self.copied_files if not self.has(file)}
        self.save(tensors, output)
        # transformers loads in the dtype that the config names, which could round the changes away.
        config = self.config()
        config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
        (output / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        for file in stale:
            (output / file).unlink(missing_ok=True)
