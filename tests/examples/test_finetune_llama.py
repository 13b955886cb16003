"""The Llama example, on tiny checkpoints made here, against a forward pass in NumPy."""

import json
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

sys.path.append(str(Path(__file__).parents[2] / "examples"))  # As for a script run from there.

import finetune_llama
import llama
import model_folder
import training
from llama_config import Config
from llama_folder import LlamaFolder

pytestmark = pytest.mark.slow

WORDS = "the quick brown fox jumps over a lazy dog".split()
TEXT = " ".join(WORDS * 12)
LENGTH = 12
TINY = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
EMBEDDING, HEAD, INDEX = (
    "model.embed_tokens.weight",
    "lm_head.weight",
    "model.safetensors.index.json",
)


def random_tensors(config, dtype=np.float32):
    width, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    size = config.get("head_dim") or width // heads
    keys = (config["num_key_value_heads"] or heads) * size
    qkv_bias = config.get("attention_bias") or config["model_type"] == "qwen2"
    layer = {
        "input_layernorm": ((width,), False),
        "post_attention_layernorm": ((width,), False),
        "self_attn.q_proj": ((heads * size, width), qkv_bias),
        "self_attn.k_proj": ((keys, width), qkv_bias),
        "self_attn.v_proj": ((keys, width), qkv_bias),
        "self_attn.o_proj": ((width, heads * size), config.get("attention_bias")),
        "mlp.gate_proj": ((inner, width), config.get("mlp_bias")),
        "mlp.up_proj": ((inner, width), config.get("mlp_bias")),
        "mlp.down_proj": ((width, inner), config.get("mlp_bias")),
    }
    shapes = {EMBEDDING: (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes[HEAD] = shapes[EMBEDDING]
    for i in range(config["num_hidden_layers"]):
        for name, (shape, bias) in layer.items():
            shapes[f"model.layers.{i}.{name}.weight"] = shape
            if bias:
                shapes[f"model.layers.{i}.{name}.bias"] = shape[:1]
    rng = np.random.default_rng(0)
    return {name: rng.normal("norm" in name, 0.2, shapes[name]).astype(dtype) for name in shapes}


def write_folder(folder, config, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def numpy_logits(tensors, tokens, theta=10000, slowed=lambda frequency: frequency, epsilon=1e-6):
    """One sequence, a head at a time, in float64, with rotations as complex products."""
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}

    def dense(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + epsilon) * tensors[f"{name}.weight"]

    def rotated(x):
        half = x.shape[1] // 2
        frequencies = [slowed(theta ** (-i / half)) for i in range(half)]
        return (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * np.outer(range(len(x)), frequencies))

    x = tensors[EMBEDDING][tokens]
    for name in (f"model.layers.{i}" for i in range(TINY["num_hidden_layers"])):
        normed = norm(f"{name}.input_layernorm", x)
        q, k, v = (dense(f"{name}.self_attn.{part}_proj", normed) for part in "qkv")
        size, mixed = q.shape[1] // TINY["num_attention_heads"], []
        q, k, v = (np.hsplit(part, part.shape[1] // size) for part in (q, k, v))
        for head in range(len(q)):
            group = head * len(k) // len(q)
            scores = (rotated(q[head]) @ rotated(k[group]).conj().T).real / np.sqrt(size)
            shares = np.tril(np.exp(scores))
            mixed.append(shares / shares.sum(1, keepdims=True) @ v[group])
        x = x + dense(f"{name}.self_attn.o_proj", np.hstack(mixed))
        normed = norm(f"{name}.post_attention_layernorm", x)
        gate, up = (dense(f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
        x = x + dense(f"{name}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return norm("model.norm", x) @ tensors.get(HEAD, tensors[EMBEDDING]).T


def llama3_slowed(frequency):
    wavelength = 2 * np.pi / frequency
    if wavelength < 32 / 4:
        return frequency
    if wavelength > 32 / 1:
        return frequency / 8
    blend = (32 / wavelength - 1) / (4 - 1)
    return blend * frequency + (1 - blend) * frequency / 8


def numpy_held_out_loss(tensors):
    tokens = [WORDS.index(word) for word in TEXT.split()]
    (window,) = training.Corpus(tokens, LENGTH, 1).held_out_windows()
    logits = numpy_logits(tensors, window[:-1])
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(LENGTH), window[1:]])


def loaded(path, dtype=jnp.float32, lora_rank=None):
    folder = LlamaFolder.find(str(path))
    model, *shapes = llama.from_shapes(Config.from_dict(folder.config()), dtype, lora_rank)
    return model, *folder.load(*shapes)


TOKENS = np.random.default_rng(1).integers(len(WORDS), size=(2, LENGTH))


def logits_of(path, *options):
    model, weights, frozen = loaded(path, *options)
    return jax.jit(model.logits)(weights, TOKENS, frozen)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", TINY, random_tensors(TINY))


@pytest.fixture
def run(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(TEXT)
    usual = "--model", tmp_path / "model", "--output", tmp_path / "out", "--text", text
    return lambda *options: finetune_llama.main(
        [str(option) for option in (*usual, "--length", LENGTH, *options)]
    )


def refusal(run, *options):
    with pytest.raises(SystemExit) as caught:
        run(*options)
    return caught.value.code


VARIANTS = {
    "silent config": ({"num_key_value_heads": None, "rope_scaling": None}, np.float32, {}),
    "tied, wide heads": (
        {"tie_word_embeddings": True, "head_dim": 12, "rope_theta": 50, "rms_norm_eps": 0.01},
        jnp.bfloat16,
        {"theta": 50, "epsilon": 0.01},
    ),
    "biases, linear rope": (
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 4}},
        np.float16,
        {"slowed": lambda frequency: frequency / 4},
    ),
    "llama3 rope": (
        {"rope_parameters": LLAMA3 | {"rope_theta": 100.0}},
        jnp.bfloat16,
        {"theta": 100, "slowed": llama3_slowed},
    ),
    "mistral": ({"model_type": "mistral", "sliding_window": LENGTH}, np.float32, {}),
    "qwen2": ({"model_type": "qwen2", "sliding_window": 4}, np.float32, {}),
}


@pytest.mark.parametrize(("changes", "dtype", "reference"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_numpy(tmp_path, changes, dtype, reference):
    tensors = random_tensors(TINY | changes, dtype)
    logits = logits_of(write_folder(tmp_path, TINY | changes, tensors, shards=3))
    expected = [numpy_logits(tensors, row, **reference) for row in TOKENS]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_both_spellings_of_rope_mean_the_same():
    old = Config.from_dict(TINY | {"rope_theta": 100.0, "rope_scaling": LLAMA3})
    assert old == Config.from_dict(TINY | {"rope_parameters": LLAMA3 | {"rope_theta": 100.0}})


def test_new_adapters_in_bfloat16_change_logits_only_by_rounding(folder):
    expected = [numpy_logits(random_tensors(TINY), row) for row in TOKENS]
    assert 1e-3 < np.abs(logits_of(folder, jnp.bfloat16, 2) - np.array(expected)).max() < 0.2


def test_redundant_tensors_are_passed_over(tmp_path):
    config = TINY | {"tie_word_embeddings": True}
    tensors = random_tensors(config)
    redundant = {
        HEAD: tensors[EMBEDDING],
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32),
    }
    _, weights, _ = loaded(write_folder(tmp_path, config, tensors | redundant))
    assert len(jax.tree.leaves(weights)) == len(tensors)


def test_whole_model_trains_in_place_over_its_shards(run, tmp_path, capsys):
    tensors = random_tensors(TINY, jnp.bfloat16)
    folder = write_folder(tmp_path / "model", TINY | {"dtype": "bfloat16"}, tensors, shards=2)
    run("--output", folder, "--steps", 8, "--learning-rate", 1e-2, "--memory-budget", "1MiB")
    before, *_, after = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))

    assert after < before - 0.5
    files = {file.name for file in folder.iterdir()}
    assert files == {"config.json", "tokenizer.json", "model.safetensors"}
    saved = load_file(folder / "model.safetensors")
    assert numpy_held_out_loss(tensors) == pytest.approx(before, abs=1e-3)
    assert numpy_held_out_loss(saved) == pytest.approx(after, abs=1e-3)
    assert [name for name in tensors if np.array_equal(tensors[name], saved[name])] == []
    assert json.loads((folder / "config.json").read_text()) == TINY | {"dtype": "float32"}
    loaded(folder)


def test_only_adapters_train_and_they_are_saved_merged(run, folder, tmp_path, capsys):
    companions = "chat_template.jinja", "generation_config.json", "tokenizer_config.json"
    for file in companions:
        (folder / file).write_text(file)
    run("--lora-rank", 2, "--steps", 8, "--learning-rate", 3e-2)
    before, *_, after = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))

    assert after < before - 0.5
    tensors, saved = random_tensors(TINY), load_file(tmp_path / "out/model.safetensors")
    assert numpy_held_out_loss(saved) == pytest.approx(after, abs=1e-3)
    ranks = {name: np.linalg.matrix_rank(saved[name] - tensors[name], 1e-5) for name in saved}
    assert ranks == {name: 2 * ("_proj" in name) for name in tensors}
    assert tuple((tmp_path / "out" / file).read_text() for file in companions) == companions


@pytest.mark.slow
def test_offloading_trains_to_the_same_weights_in_less_than_the_state_takes(run, tmp_path, capsys):
    config = TINY | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
    write_folder(tmp_path / "model", config, random_tensors(config))

    def trained(*options):
        run("--steps", 2, "--batch-size", 1, *options)
        return load_file(tmp_path / "out" / "model.safetensors")

    expected = trained()
    state = 3 * sum(x.nbytes for x in expected.values())
    assert "offload=True" in refusal(run, "--memory-budget", f"{int(0.9 * state)}B")
    found = trained("--offload", "--memory-budget", f"{int(0.9 * state)}B")
    assert "On the host:" in capsys.readouterr().out
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=2e-5)


def test_saving_keeps_frozen_weights_unrounded_and_drops_another_models_files(folder, tmp_path):
    output = write_folder(tmp_path / "out", TINY, random_tensors(TINY), shards=2)
    for file in "chat_template.jinja", "notes.txt":
        (output / file).touch()
    _, weights, frozen = loaded(folder, jnp.bfloat16, 2)
    LlamaFolder(folder).save_with(weights, frozen, output)
    np.testing.assert_equal(load_file(output / "model.safetensors"), random_tensors(TINY))
    files = {file.name for file in output.iterdir()}
    assert files == {"config.json", "tokenizer.json", "model.safetensors", "notes.txt"}


def test_diverged_weights_do_not_replace_the_model(folder):
    _, weights, frozen = loaded(folder)
    diverged = jax.tree.map(lambda weight: np.full(weight.shape, np.nan, np.float32), weights)
    assert "not finite" in refusal(LlamaFolder(folder).save_with, diverged, frozen, folder)
    np.testing.assert_equal(load_file(folder / "model.safetensors"), random_tensors(TINY))


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_step_from_shapes_takes_jaxs_gradient_and_checkpoint(lora_rank):
    step, args = finetune_llama.step_from_shapes(
        TINY,
        2,
        LENGTH,
        lora_rank=lora_rank,
        value_and_grad=jax.value_and_grad,
        wrap_layer=jax.checkpoint,
    )
    assert {type(leaf) for leaf in jax.tree.leaves(args)} == {jax.ShapeDtypeStruct}
    weights, _, _, frozen = args
    assert {leaf.dtype.name for leaf in jax.tree.leaves(weights)} == {"float32"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(frozen)} <= {"bfloat16"}
    equations = jax.make_jaxpr(step)(*args).eqns
    assert sum("prevent_cse" in eqn.params for eqn in equations) == TINY["num_hidden_layers"]
    matmuls = [eqn for eqn in equations if eqn.primitive.name == "dot_general"]
    assert {x.aval.dtype.name for eqn in matmuls for x in eqn.invars} == {"bfloat16"}


def test_target_plans_from_the_config_alone(run, tmp_path, capsys):
    (tmp_path / "model").mkdir()
    config = TINY | {"vocab_size": 2**30, "num_hidden_layers": 1}  # Weights of 256 GiB.
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    run("--target", "cpu", "--lora-rank", 2)
    assert re.search(r"other arguments +256\.0+ GiB", capsys.readouterr().out)
    assert not (tmp_path / "out").exists()
    assert "h100" in refusal(run, "--target", "h1000")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A sharded repository, and the cache that a stand-in for the hub's client fills from it."""
    repository = write_folder(tmp_path / "repository", TINY, random_tensors(TINY), shards=2)
    (cache := tmp_path / "cache").mkdir()

    def download(name, file, revision=None):
        if name != "maker/tiny" or not (repository / file).exists():
            raise LocalEntryNotFoundError("not found")
        return shutil.copy(repository / file, cache)

    monkeypatch.setattr(model_folder, "hf_hub_download", download)
    return repository, cache


def test_a_hub_name_fetches_only_what_is_needed(hub):
    repository, cache = hub
    (repository / "chat_template.jinja").touch()
    needed = {file.name for file in repository.iterdir()}
    (repository / "consolidated.safetensors").touch()
    LlamaFolder.find("maker/tiny", config_only=True)
    assert [file.name for file in cache.iterdir()] == ["config.json"]
    assert LlamaFolder.find("maker/tiny").path == cache
    assert {file.name for file in cache.iterdir()} == needed
    assert "is not a folder, nor a model" in refusal(LlamaFolder.find, "maker/other")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_type is "yarn"'),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "not one flat object"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is missing"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 5}}, "low_freq_factor is 5"),
        ({"model_type": "mistral", "sliding_window": LENGTH - 1}, "sliding_window of 11"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4}, "sliding_w"),
        ({"max_position_embeddings": LENGTH - 1}, "reads 11 at most"),
        ({"num_key_value_heads": 3}, "does not divide 4"),
        ({"head_dim": 7}, "head_dim is 7"),
        ({"hidden_size": "32"}, 'hidden_size is "32"'),
        ({"hidden_size": 32.5}, "whole number"),
        ({"tie_word_embeddings": "false"}, 'tie_word_embeddings is "false"'),
        ({"vocab_size": 4}, "vocab_size is 4"),
        ({"num_hidden_layers": 3}, "has no model.layers.2."),
        ({"num_hidden_layers": 1}, "no place for model.layers.1."),
        ({"intermediate_size": 8}, "has shape (32, 24), and not (32, 8)"),
        ({"tie_word_embeddings": True}, "lm_head.weight is not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_would_be_computed_wrongly_is_refused(run, folder, changes, cause):
    (folder / "config.json").write_text(json.dumps(TINY | changes))
    assert cause in refusal(run)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", '{"model_type": "llama",}', "line 1"),
        ("config.json", "[]", "not a JSON object"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "a pointer to a large file", "tokenizer.json: "),
        ("model-1.safetensors", None, "has no model-1.safetensors"),
        ("model-1.safetensors", "a pointer to a large file", "model-1.safetensors: "),
        (INDEX, None, "has no model.safetensors"),
        (INDEX, "{}", "no weight_map"),
        (INDEX, '{"weight_map": {"a": "../a.safetensors"}}', "not a safetensors file beside it"),
    ],
)
def test_a_broken_folder_is_refused(run, tmp_path, file, content, cause):
    folder = write_folder(tmp_path / "model", TINY, random_tensors(TINY), shards=2)
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(content)
    assert cause in refusal(run)


@pytest.mark.parametrize(("dtype", "name"), [(np.int8, "I8"), (jnp.float8_e4m3fn, "F8_E4M3")])
def test_quantised_tensors_are_refused(run, tmp_path, dtype, name):
    write_folder(tmp_path / "model", TINY, random_tensors(TINY, dtype))
    assert f"as {name}: quantisation" in refusal(run)
