"""Pretrained models in the Hugging Face layout: finding, reading and saving a folder."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import training
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"  # Lists the shards of a model in several files.
COPIED_FILES = [CONFIG_FILE, TOKENIZER_FILE, "tokenizer_config.json", "generation_config.json"]
FLOAT_TYPES = ("BF16", "F16", "F32", "F64")

Tensors = dict[str, np.ndarray]


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {file}: {error}")
    if not isinstance(content, dict):
        sys.exit(f"Cannot read {file}: it is not a JSON object.")
    return content


def make_output(output: Path) -> None:
    """Call this before training, so that a bad path does not lose its result."""
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {output}: {error.strerror}.")


@dataclass
class Folder:
    path: Path
    copied_files: ClassVar[list[str]] = COPIED_FILES

    @classmethod
    def find(cls, name: str, *, config_only: bool = False) -> Self:
        """The local folder of this name, or else the model hub's."""
        folder = cls(training.path(name))
        if not folder.path.is_dir():
            try:
                folder = cls(Path(hf_hub_download(name, CONFIG_FILE)).parent)
                if not config_only:
                    folder.download_the_rest(name)
            except (OSError, ValueError) as error:
                sys.exit(f"{name} is not a folder, nor a model that could be downloaded: {error}")
        rest = [] if config_only else [*folder.weight_files(), TOKENIZER_FILE]
        if missing := [file for file in [CONFIG_FILE, *rest] if not folder.has(file)]:
            sys.exit(f"{name} is not a whole model: it has no {' and no '.join(missing)}.")
        return folder

    def download_the_rest(self, name: str) -> None:
        """Fetches by name, since a repository may hold its weights again in other formats."""
        commit = self.path.name
        for file in [*self.copied_files, WEIGHTS_FILE, INDEX_FILE]:
            with suppress(EntryNotFoundError):  # Few models have them all.
                hf_hub_download(name, file, revision=commit)
        if not self.has(WEIGHTS_FILE):
            for file in self.shards():
                hf_hub_download(name, file, revision=commit)

    def has(self, file: str) -> bool:
        return (self.path / file).is_file()

    def config(self) -> dict[str, Any]:
        return read_json(self.path / CONFIG_FILE)

    def shards(self) -> list[str]:
        if not self.has(INDEX_FILE):
            return []
        index = self.path / INDEX_FILE
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict):
            sys.exit(f"Cannot read {index}: it has no weight_map.")
        for file in places.values():
            if not str(file).endswith(".safetensors") or Path(file).name != file:
                sys.exit(f"{index} lists {file!r}, which is not a safetensors file beside it.")
        return sorted(set(places.values()))

    def weight_files(self) -> list[str]:
        """A single file wins over shards, as it does in transformers."""
        return [WEIGHTS_FILE] if self.has(WEIGHTS_FILE) else self.shards() or [WEIGHTS_FILE]

    def tensors(self, wanted: Callable[[str], bool]) -> Tensors:
        """The tensors whose names are wanted, on the host and in their stored dtypes."""
        tensors = {}
        for file in (self.path / name for name in self.weight_files()):
            try:
                with safe_open(file, framework="numpy") as stored:
                    for name in filter(wanted, stored.keys()):
                        if (dtype := stored.get_slice(name).get_dtype()) not in FLOAT_TYPES:
                            sys.exit(f"{file} has {name} as {dtype}: quantisation is unsupported.")
                        tensors[name] = stored.get_tensor(name)
            except (OSError, SafetensorError) as error:
                sys.exit(f"Cannot read {file}: {error}")
        return tensors

    def encode(self, text: str) -> list[int]:
        file = self.path / TOKENIZER_FILE
        try:
            tokenizer = Tokenizer.from_file(str(file)).compile()
        except Exception as error:  # The library has no error class of its own.
            sys.exit(f"Cannot read {file}: {error}")
        return tokenizer.encode(text, padding=None, truncation=None).ids

    def save(self, tensors: Tensors, output: Path) -> None:
        """Writes this model with other tensors. `output` may be this folder."""
        for file in filter(self.has, self.copied_files):
            (output / file).write_bytes((self.path / file).read_bytes())
        # safetensors writes an array's buffer as it lies, whatever its strides.
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        save_file(tensors, output / WEIGHTS_FILE, metadata={"format": "pt"})
