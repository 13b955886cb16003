"""What a Llama-family config.json says about the model, and what of it is refused."""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

# What transformers assumes for each model type, where a config is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
}
# Only these values are implemented. The first is what a silent config means.
SUPPORTED = {
    "quantization_config": (None,),
    "quantization": (None,),  # MLX's name for it.
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}


class Unsupported(ValueError):
    """The config is broken, or describes a model that would not be computed exactly."""


def choice(config: dict[str, Any], key: str, supported: tuple[Any, ...]) -> Any:
    value = config.get(key, supported[0])
    if value not in supported:
        options = " or ".join(map(json.dumps, supported))
        raise Unsupported(f"{key} is {json.dumps(value)}, and only {options} is supported")
    return value


def flag(config: dict[str, Any], key: str) -> bool:
    return bool(choice(config, key, (False, True, None)))


def number(config: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise Unsupported(f"{key} is missing")
    if type(value) not in (int, float) or not value > 0:
        raise Unsupported(f"{key} is {json.dumps(value)}, and must be a positive number")
    return value


def count(config: dict[str, Any], key: str, default: int | None = None) -> int:
    if (value := number(config, key, default)) % 1:
        raise Unsupported(f"{key} is {value}, and must be a whole number")
    return int(value)


def rope_frequencies(config: dict[str, Any], head_width: int) -> tuple[float, ...]:
    """The angle, in radians, that each pair of a head's features turns by from token to token."""
    # transformers 4 has `rope_theta` beside `rope_scaling`; 5 has it all in `rope_parameters`.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise Unsupported(f"the rope parameters are {json.dumps(rope)}, and not one flat object")
    rope = config | {"rope_type": rope.get("type", "default")} | rope
    choice(rope, "partial_rotary_factor", SUPPORTED["partial_rotary_factor"])
    kind = choice(rope, "rope_type", ("default", "linear", "llama3"))

    frequencies = number(rope, "rope_theta", 10000) ** -(np.arange(0, head_width, 2) / head_width)
    if kind == "linear":
        frequencies /= number(rope, "factor")
    if kind == "llama3":
        # A pair is slowed by `factor` if it made few turns in the original context, and is left
        # alone if it made many.
        key = "original_max_position_embeddings"
        context = count(config, key, count(rope, key, config["max_position_embeddings"]))
        few, many = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
        if few > many:
            raise Unsupported(f"low_freq_factor is {few}, which is over high_freq_factor")
        turns = frequencies * context / (2 * np.pi)
        frequencies *= np.interp(turns, [few, many], [1 / number(rope, "factor"), 1])
    return tuple(frequencies.tolist())


@dataclass(frozen=True)
class Config:
    vocab: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    epsilon: float
    frequencies: tuple[float, ...]
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    positions: int
    sliding_window: int | None

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Reads the content of a config.json. Raises `Unsupported`, naming the key at fault."""
        kind = choice({"model_type": None} | config, "model_type", tuple(DEFAULTS))
        config = DEFAULTS[kind] | config
        for key, supported in SUPPORTED.items():
            choice(config, key, supported)
        if "AutoModelForCausalLM" in (config.get("auto_map") or ()):
            raise Unsupported("auto_map names the model's own code, which is not supported")

        width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
        key_heads = count(config, "num_key_value_heads", heads)
        if heads % key_heads:
            raise Unsupported(f"num_key_value_heads is {key_heads}, which does not divide {heads}")
        head_width = count(config, "head_dim", width // heads)
        if head_width % 2:
            raise Unsupported(f"head_dim is {head_width}, and rope needs it even")
        attention_bias = kind == "llama" and flag(config, "attention_bias")
        slides = kind == "mistral" or (kind == "qwen2" and flag(config, "use_sliding_window"))
        slides = slides and config["sliding_window"] is not None
        return cls(
            vocab=count(config, "vocab_size"),
            width=width,
            mlp_width=count(config, "intermediate_size"),
            layers=count(config, "num_hidden_layers"),
            heads=heads,
            key_heads=key_heads,
            head_width=head_width,
            epsilon=number(config, "rms_norm_eps", 1e-6),
            frequencies=rope_frequencies(config, head_width),
            tied=flag(config, "tie_word_embeddings"),
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias,
            mlp_bias=kind == "llama" and flag(config, "mlp_bias"),
            positions=count(config, "max_position_embeddings"),
            sliding_window=count(config, "sliding_window") if slides else None,
        )

    def check_length(self, length: int) -> None:
        if length > self.positions:
            raise Unsupported(f"the length is {length}, but it reads {self.positions} at most")
        # A window that holds the whole input hides nothing, so plain causal attention is exact.
        if self.sliding_window is not None and length > self.sliding_window:
            raise Unsupported(
                f"the length is {length}, and one past its sliding_window of "
                f"{self.sliding_window} is not supported"
            )
