"""Random training steps against plain JAX. `python -m tests.hunt` runs any range of seeds."""

import pytest

from tests import hunt
from tests.support.dataflow_programs import check, random_program


def seeds(quick, count):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in range(count)]


@pytest.mark.parametrize("seed", seeds(range(3, 8), 48))
def test_on_one_device(seed):
    check(random_program(seed))


@pytest.mark.parametrize("seed", seeds(range(1, 4), 33))
def test_on_a_mesh(seed):
    if seed == 32:
        pytest.xfail("XLA aborts as it partitions a gather within the loop: see docs/limits.md.")
    check(random_program(seed, on_mesh=True))


@pytest.mark.parametrize("seed", seeds([], 8))
def test_with_much_attention(seed):
    check(random_program(seed, on_mesh=seed > 5, often="attention"))


@pytest.mark.slow
def test_the_command_counts_the_passes(capsys):
    assert hunt.main(["0", "2"]) == 0
    assert "2 reached expand.j" in capsys.readouterr().out


def test_the_command_names_each_seed_that_ends_its_process(capsys, monkeypatch):
    monkeypatch.setattr(hunt.sys, "executable", "false")
    assert hunt.main(["5", "7"]) == 1
    assert "2 failed: [5, 6]" in capsys.readouterr().out
