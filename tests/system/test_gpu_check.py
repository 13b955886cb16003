"""The parts of `make gpu-check`, with the CPU standing in for the card."""

import json
import os
import time

import jax
import jax.numpy as jnp
import pytest

from benchmarks import command, gpu, measure, offload
from benchmarks.census import census
from tests.on_device import Recorder

pytestmark = pytest.mark.slow

TINY = "--target cpu --rounds 1 --set length=64 --set width=32 --set batch=8 --set features=4"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def here(function, *args, deadline=None):
        return function(*args)

    for module in (command, gpu, offload):
        monkeypatch.setattr(module, "in_fresh_process", here)
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(gpu.JaxTrainer, "peak_bytes", lambda self: 3 * 2**20)
    file = tmp_path / "gpu.json"

    def run(arguments):
        gpu.main([*arguments.split(), "--json", str(file)])
        return run.saved()

    run.saved = lambda: json.loads(file.read_text())
    return run


def test_a_device_that_is_here_is_timed_and_its_numbers_compared(run):
    results = run(f"lstm {TINY}")
    rows = {row["variant"]: row for row in results["lstm"]}
    assert list(rows) == ["jit", "anfgrad", "checkpoint", "budgeted"]
    shares = {row["MFU %"] * row["step ms"] for row in rows.values()}
    assert max(shares) == pytest.approx(min(shares)) and min(shares) > 0
    assert {row["measured peak MiB"] for row in rows.values()} == {3}
    targets = {row["quantity"]: row for row in results["targets"]}
    ratio = rows["anfgrad"]["kernels"] / rows["jit"]["kernels"]
    assert targets["lstm: anfgrad / jit, kernels"]["measured"] == ratio
    assert targets["lstm: budgeted, error in the third loss"]["met"]


def test_offloading_is_timed_beside_the_plain_step_and_the_transfers_alone(run, tmp_path):
    sizes = "layers=4 width=64 heads=2 kv_heads=1 hidden=128 length=8 batch=2 vocab=256"
    sets = [word for size in sizes.split() for word in ("--set", size)]
    offload.main(["--target", "cpu", "--rounds", "1", *sets, "--json", str(tmp_path / "gpu.json")])
    plain, ours = run.saved()["llama_1b on cpu"]
    assert ours["planned peak MiB"] < 0.5 * plain["planned peak MiB"]
    assert ours["transfers alone ms"] > 0 and ours["host GiB"] > plain["host GiB"] == 0
    assert [row["met"] for row in run.saved()["targets"]] == [True]
    timed = {
        "step ms": 120,
        "transfers alone ms": 80,
        "measured peak MiB": 2 * ours["planned peak MiB"],
    }
    _, peak, overlap = offload.targets(plain | {"step ms": 100}, ours | timed, is_cpu=False)
    assert (peak["met"], overlap["measured"]) == (False, 0.75)


def test_rows_are_saved_as_they_come_and_one_failure_does_not_stop_the_rest(run, monkeypatch):
    seen = []

    def fake(case, variant, *_):
        seen.append([row["variant"] for row in run.saved().get("gpt2", [])])
        if variant == "anfgrad":
            raise MemoryError("no room")
        return {"kernels": 1}

    monkeypatch.setattr(gpu, "measure", fake)
    with pytest.raises(SystemExit, match="1"):
        run("gpt2 --target cpu --variants jit anfgrad scan")
    assert seen == [[], ["jit"], ["jit"]]
    assert [row["variant"] for row in run.saved()["gpt2"]] == ["jit", "scan"]
    assert run.saved()["failed"][0]["error"] == "MemoryError: no room"


def test_a_worker_is_stopped_at_the_deadline(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(TimeoutError):
        measure.in_fresh_process(time.sleep, 600, deadline=time.monotonic() + 0.1)


def test_the_census_counts_each_trip_and_only_the_rows_that_it_touches():
    def counted(trips):
        rows = jax.ShapeDtypeStruct((trips, 2**12), jnp.float32)
        loop = lambda xs: jax.lax.scan(lambda c, x: (c, jnp.sin(x)), 0, xs)[1]
        return census(jax.jit(loop).lower(rows).compile())

    few, many = counted(100), counted(200)
    assert many["kernels"] - few["kernels"] >= 100
    row = 4 * 2**12
    assert 2 * row <= (many["bytes"] - few["bytes"]) / 100 < 5 * row


def test_outcomes_are_recorded_until_time_runs_out(tmp_path):
    tests, file = tmp_path / "test_some.py", tmp_path / "tests.json"
    tests.write_text("def test_wrong(): assert 1 == 2\ndef test_late(): pass\n")
    recorder = Recorder(file, deadline=0, device={})
    assert pytest.main([str(tests), "-p", "no:cacheprovider"], [recorder]) != pytest.ExitCode.OK
    results = json.loads(file.read_text())
    ((name, entry),) = results["tests"].items()
    assert name.endswith("test_wrong") and "assert 1 == 2" in entry["error"]
    assert not results["finished"]
