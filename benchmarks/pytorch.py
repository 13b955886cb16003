"""The GPTs and the Llama in PyTorch, with fused attention and AdamW, from the same weights."""

import os
import tempfile
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

from benchmarks.command import Case
from benchmarks.measure import resident_peak
from benchmarks.variants import LEARNING_RATE, WEIGHT_DECAY, arguments, tree_bytes


def gpt_loss(params: Any, tokens: torch.Tensor, heads: int) -> torch.Tensor:
    def norm(p: Any, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], p["gain"], p["bias"])

    def dense(p: Any, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, p["w"].T, p["b"])

    x = functional.embedding(tokens[:, :-1], params["tokens"]) + params["positions"]
    for p in params["blocks"]:
        qkv = dense(p["qkv"], norm(p["norm1"], x)).chunk(3, -1)
        q, k, v = (a.unflatten(-1, (heads, -1)).transpose(1, 2) for a in qkv)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(p["out"], mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(dense(p["up"], norm(p["norm2"], x)), approximate="tanh")
        x = x + dense(p["down"], hidden)
    logits = norm(params["norm"], x) @ params["tokens"].T
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def llama_loss(params: Any, tokens: torch.Tensor, heads: int) -> torch.Tensor:
    """Rows of padding see no key. They come out differently here, but no loss reads them."""
    params, inputs, labels = params["params"], tokens[:, :-1], tokens[:, 1:]
    table, real = params["Embed_0"]["embedding"], inputs > 0
    size = table.shape[1] // heads
    rates = 10000.0 ** (-torch.arange(size // 2, device=table.device) / (size // 2))
    angle = (real.cumsum(-1) - 1).clamp(min=0)[:, None, :, None] * rates

    def norm(p: Any, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], p["scale"], 1e-6)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        (a, b), sin, cos = x.chunk(2, -1), angle.sin(), angle.cos()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    x = functional.embedding(inputs, table)
    for p in (params[f"layer_{i}"] for i in range(len(params) - 2)):
        w = {name: x["base"]["kernel"] for name, x in p.items() if "base" in x}
        h = norm(p["RMSNorm_0"], x)
        q, k, v = ((h @ w[name]).unflatten(-1, (-1, size)).transpose(1, 2) for name in "qkv")
        # Padding follows the real tokens, so for those the causal mask is the whole mask.
        mixed = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + mixed.transpose(1, 2).flatten(2) @ w["o"]
        h = norm(p["RMSNorm_1"], x)
        x = x + (functional.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
    logits = norm(params["RMSNorm_0"], x) @ table.T
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0)


class TorchTrainer:
    def __init__(self, case: Case, compiled: bool) -> None:
        # An empty cache, as the other contenders have.
        self.cache = tempfile.TemporaryDirectory()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = self.cache.name
        self.device = "cpu" if jax.default_backend() == "cpu" else "cuda"
        if self.device == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, as JAX has by default.

        def tensor(array: jax.Array) -> torch.Tensor:
            return torch.tensor(np.asarray(array), device=self.device)

        workload = case.build()
        self.input_bytes = tree_bytes(arguments(workload))
        self.params = jax.tree.map(lambda array: tensor(array).requires_grad_(), workload.params)
        self.tokens = tensor(workload.batch).long()
        self.heads, self.bfloat16 = case.options()["heads"], case.bfloat16
        loss = llama_loss if case.name.startswith("llama") else gpt_loss
        self.loss = torch.compile(loss) if compiled else loss
        self.optimizer = torch.optim.AdamW(
            jax.tree.leaves(self.params), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

    def run(self, steps: int) -> float:
        for _ in range(steps):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.bfloat16):
                loss = self.loss(self.params, self.tokens, self.heads)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item()  # Waits for the update too, which is ahead of it on the stream.

    def peak_bytes(self) -> int | None:
        if self.device == "cpu":
            return resident_peak(self)
        torch.cuda.reset_peak_memory_stats()
        self.run(1)
        return torch.cuda.max_memory_allocated()
