import jax
import pytest

import anfgrad as ag
from anfgrad.passes.recompute import problem
from benchmarks import workloads
from tests.support.budgets import bytes_of
from tests.support.layers import assert_close, cheap_launches


@pytest.mark.slow
def test_layers_that_mix_their_examples_run_in_halves_where_that_is_faster(monkeypatch):
    loss, *args = workloads.resnet(blocks=3, widths=(16,), batch=8)

    def planned():
        step = ag.compile(ag.grad(loss), memory_budget=2 * bytes_of(args) + 12 * 2**19)
        return step, step.explain(*args)._program.seconds

    with cheap_launches():
        step, seconds = planned()
        monkeypatch.setattr(problem, "_SLOW", 1e9)
        assert seconds < 0.9 * planned()[1]
    assert_close(step(*args), jax.grad(loss)(*args), 1e-3)
