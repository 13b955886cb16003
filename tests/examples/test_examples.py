"""The demo and the fine-tuning example, run as their users run them, but briefly."""

import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.flax import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import anfgrad as ag

sys.path.append(str(Path(__file__).parents[2] / "examples"))  # As for a script run from there.

import demo
import finetune_gpt2
import paragraphs
import training
from gpt import GPT

pytestmark = pytest.mark.slow

SMALL = GPT(vocab=256, length=32, width=32, layers=3, heads=2)
WORDS = "the quick brown fox jumps over a lazy dog".split()
TINY = GPT(vocab=len(WORDS), length=16, width=16, layers=2, heads=2)
TINY_CONFIG = {
    "model_type": "gpt2",
    "vocab_size": TINY.vocab,
    "n_positions": TINY.length,
    "n_embd": TINY.width,
    "n_layer": TINY.layers,
    "n_head": TINY.heads,
    "layer_norm_epsilon": TINY.epsilon,
}


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"held-out loss (\S+)", output)]


def peaks(output):
    return [float(size) for size in re.findall(r"Peak memory.*: (\S+) MiB", output)]


def refusal(main, *argv):
    with pytest.raises(SystemExit) as caught:
        main([str(arg) for arg in argv])
    return caught.value.code


@pytest.fixture(scope="module")
def loss_curve():
    corpus = training.Corpus(list(training.read_text(None).encode()), SMALL.length, 8)
    optimizer = training.adamw(1e-2, 20)

    def run(compile_step, value_and_grad):
        step = compile_step(training.training_step(SMALL, optimizer, value_and_grad))
        weights, losses = SMALL.random_weights(), []
        state = optimizer.init(weights)
        for index in range(20):
            weights, state, loss = step(weights, state, corpus.batch(index))
            losses.append(float(loss))
        return losses

    return run


@pytest.fixture(scope="module")
def jax_losses(loss_curve):
    return loss_curve(jax.jit, jax.value_and_grad)


@pytest.mark.parametrize("budget", [None, "min"])
def test_twenty_steps_follow_the_loss_curve_of_jax(loss_curve, jax_losses, budget):
    compile_step = ag.compile(memory_budget=budget, donate_argnums=training.DONATED)
    losses = loss_curve(compile_step, ag.value_and_grad)
    np.testing.assert_allclose(losses, jax_losses, rtol=1e-3)
    assert losses[-1] < losses[0] - 1


def test_demo_trains_within_its_default_budget(capsys, monkeypatch, optimised_machine_code):
    monkeypatch.setattr(demo, "SAMPLE_BYTES", 20)
    demo.main(["--steps", "3"])
    output = capsys.readouterr().out
    budget = float(re.search(r"budget of (\d+)MiB", output)[1])
    with_budget, without = peaks(output)
    assert with_budget <= budget < without
    losses = held_out_losses(output)
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert output.split("A sample:\n\n")[1].removesuffix("\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"Too little.", "too short: it has 12 tokens, and it takes 130"),
        ("Saved as Unicode. ".encode("utf-16") * 20, "not UTF-8"),
    ],
    ids=["missing", "empty", "blank", "short", "utf-16"],
)
def test_unusable_text_is_refused_by_its_cause(tmp_path, content, cause):
    file = tmp_path / "my text.txt"
    if content is not None:
        file.write_bytes(content)
    assert cause in refusal(demo.main, "--text", file)


@pytest.mark.parametrize(
    "saved", ["\ufeffcaf\xe9\r\nau lait\r\n", "cafe\u0301\nau lait", "caf\xe9\rau lait\n \n\n"]
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    file = tmp_path / "notes.txt"
    file.write_bytes(saved.encode())
    assert training.read_text(file) == "caf\xe9\nau lait\n"


@pytest.mark.parametrize("count", [18, 19, 200, 100_000])
def test_no_held_out_token_is_trained_on(count):
    corpus = training.Corpus(np.arange(count), length=8, batch_size=64)
    trained = np.concatenate([corpus.batch(step) for step in range(50)])
    held_out = corpus.held_out_windows()
    assert trained.shape[1] == held_out.shape[1] == 9
    assert trained.max() < held_out.min()


@pytest.fixture
def model_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    save_file(TINY.random_weights(), folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def finetune_options(model_folder, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(WORDS * 40))
    options = "--model", model_folder, "--text", text, "--output", tmp_path / "out", "--length", 16
    return [str(option) for option in options]


def test_finetuned_folder_loads_again_with_what_it_learnt(finetune_options, tmp_path, capsys):
    finetune_gpt2.main([*finetune_options, "--steps", "12", "--learning-rate", "1e-2"])
    output = capsys.readouterr().out
    before, *_, after = held_out_losses(output)
    assert after < before - 0.3
    assert len(peaks(output)) == 2

    saved = finetune_gpt2.ModelFolder.find(str(tmp_path / "out"))
    windows = training.Corpus(saved.encode(" ".join(WORDS * 40)), 16, 1).held_out_windows()
    assert jax.jit(saved.model().loss)(saved.weights(), windows) == pytest.approx(after, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--length", 17], "reads 16 at most"),
        (["--memory-budget", "plenty"], "plenty"),
        (["--memory-budget", "1KiB"], "budget"),
    ],
)
def test_finetuning_refuses_impossible_options(finetune_options, options, cause):
    assert cause in refusal(finetune_gpt2.main, *finetune_options, *options)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", "a pointer to a large file", "Cannot read"),
        ("config.json", json.dumps(TINY_CONFIG | {"model_type": "llama"}), "model_type='llama'"),
        ("config.json", json.dumps(TINY_CONFIG | {"n_layer": 3}), "has no h.2."),
    ],
    ids=["no tokenizer", "bad weights", "other model", "other size"],
)
def test_finetuning_refuses_a_broken_folder(finetune_options, model_folder, file, content, cause):
    (model_folder / file).unlink()
    if content is not None:
        (model_folder / file).write_text(content)
    assert cause in refusal(finetune_gpt2.main, *finetune_options)


def test_paragraphs_of_any_length_share_a_few_programs(monkeypatch, capsys, caplog):
    monkeypatch.setattr(
        paragraphs, "MODEL", GPT(vocab=256, length=512, width=16, layers=1, heads=2)
    )
    monkeypatch.setattr(paragraphs, "SIZES", [64, 128])
    paragraphs.main(["--steps", "40"])
    output = capsys.readouterr().out
    before, after = held_out_losses(output)
    programs, lengths = map(int, re.search(r"(\d+) programs served (\d+)", output).groups())
    assert after < before - 0.2 and programs == 2 and lengths > 10
    assert not caplog.records  # As one would be for exact shapes, or for a trace of each size.


def test_one_paragraph_is_too_few(tmp_path):
    (file := tmp_path / "short.txt").write_text("One line.\r\nAnd another.\r\n")
    assert "two paragraphs" in refusal(paragraphs.main, "--text", file)
