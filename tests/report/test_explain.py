"""The report of `step.explain`, against sizes worked out by hand."""

import functools
import inspect
import re
import runpy
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import anfgrad as ag
from anfgrad.compiler.budget import show_bytes
from anfgrad.report.launches import folded
from tests.support.budgets import printing_rule
from tests.support.layers import cheap_launches

WIDTH, ROWS = 64, 2048
WEIGHT, ACTIVATION = WIDTH * WIDTH * 4, ROWS * WIDTH * 4
ADAM = optax.adam(1e-3)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


W, X = f32(WIDTH, WIDTH), f32(ROWS, WIDTH)


def block(w, x):
    hidden = jnp.tanh(x @ w["up"])
    return x + jnp.tanh(hidden @ w["down"])


def loss(weights, x, block=block):
    for w in weights:
        x = block(w, x)
    return (x**2).mean()


def explained(layers, grad=ag.grad, block=block, **options):
    """The arguments' names say nothing of what they hold."""

    def step(a, b, c):
        updates, b = ADAM.update(grad(functools.partial(loss, block=block))(a, c), b)
        return optax.apply_updates(a, updates), b

    weights = [{"up": W, "down": W}] * layers
    return ag.compile(step, **options).explain(weights, jax.eval_shape(ADAM.init, weights), X)


@pytest.fixture(scope="module")
def plain():
    return explained(8, donate_argnums=(0, 1))


@pytest.fixture(scope="module")
def planned(plain):
    return explained(8, donate_argnums=(0, 1), memory_budget=int(0.75 * plain.peak_bytes))


def line(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"test_explain.py:{first + next(i for i, s in enumerate(lines) if text in s)}"


def section(report, title):
    """Its heading and its rows, with runs of spaces made single."""
    found = re.search(rf"^{title}.*(\n  .*)*", str(report), re.MULTILINE)
    return [" ".join(row.split()) for row in found[0].splitlines()] if found else []


def peak_by_xla(report):
    """Of a step with one launch, which reads all of its arguments."""
    (memory,) = (launch.memory_analysis() for launch in report.launches)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    # XLA counts the table of pointers to several results too.
    return pytest.approx(held - memory.alias_size_in_bytes, abs=32)


def test_memory_is_split_by_dataflow(plain, planned):
    for report in (plain, planned):
        memory = report.memory
        assert min(memory.values()) >= 0
        assert memory["weights"] == 16 * WEIGHT
        assert memory["optimizer state"] == 32 * WEIGHT + 4
        assert memory["other arguments"] == ACTIVATION
        assert f"weights {show_bytes(16 * WEIGHT)}" in section(report, "Memory")[1]
    assert "16 arrays in a" in section(plain, "Memory")[1]
    assert plain.memory["activations"] >= 16 * ACTIVATION > planned.memory["activations"] > 0


def test_gradient_from_jax_is_split_too():
    report = explained(1, jax.grad)
    assert report.memory["weights"] == 2 * WEIGHT
    assert report.memory["optimizer state"] == 4 * WEIGHT + 4
    assert report.memory["results"] == 6 * WEIGHT + 4
    assert not section(report, "Unplanned")


def test_gradient_from_jax_that_prints_is_named_as_unplanned():
    heading, where = section(
        ag.compile(jax.grad(lambda x: printing_rule(x) ** 2)).explain(f32()), "Unplanned"
    )
    assert "jax.grad" in heading and "ag.grad" in heading and "test_explain.py" in where


@pytest.mark.parametrize("grad", [ag.grad, jax.grad])
@pytest.mark.slow
def test_every_row_has_a_line_and_a_name_of_the_users(grad):
    def step(weights, xs):
        add = lambda total, x: (jax.tree.map(jnp.add, total, grad(loss)(weights, x)), None)
        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), xs)[0]

    weights = [{"up": W, "down": W}] * 8
    with cheap_launches():
        report = ag.compile(step, memory_budget="min").explain(weights, f32(3, ROWS, WIDTH))
    titles = "Largest", "Kept", "Recomputed", "Microbatches", "Shared cells", "Execution order"
    rows = [row for title in titles for row in section(report, title)[1:]]
    rows = [row for row in rows if not row.endswith(" times")]  # The rest of a long heading.
    assert len(rows) > 10 and [row for row in rows if "test_explain.py:" not in row] == []
    assert not re.search("Scan|Fence|Call|segment|between", " ".join(rows))
    assert "block_backward" in " ".join(rows)
    assert re.search(r"with \d+-\d+ run 3 times", section(report, "Execution order")[0])


def test_parameters_in_a_loop_of_steps():
    weight, frozen = ag.Parameter(jnp.ones(32), "weight"), ag.Parameter(jnp.ones(32), "frozen")
    optimizer, table = ag.Optimizer(optax.sgd(0.1, momentum=0.9), weight), jnp.ones(8)

    def one(_, x):
        fit = lambda: (weight * frozen * x).sum() * table.sum()
        return optimizer.update(ag.grad(fit, None, weights=weight)()), None

    report = ag.compile(lambda xs: lax.scan(one, None, xs)).explain(f32(3, 32))
    assert report.memory["weights"] == report.memory["optimizer state"] == 128
    assert (report.memory["other arguments"], report.memory["captured arrays"]) == (512, 32)
    assert report.peak_bytes == peak_by_xla(report)
    updates = " ".join(section(report, "Updates"))
    assert "2 Parameters" in updates and "weight" in updates and "frozen" not in updates


def test_bytes_are_those_of_one_device():
    mesh = jax.make_mesh((8,), ("rows",), (jax.sharding.AxisType.Auto,))
    x = X.update(sharding=NamedSharding(mesh, PartitionSpec("rows")))
    report = ag.compile(ag.grad(loss)).explain([{"up": W, "down": W}], x)
    assert report.memory["other arguments"] == ACTIVATION // 8
    assert report.memory["weights"] == 2 * WEIGHT
    assert report.peak_bytes == peak_by_xla(report)


def test_sharded_argument_that_is_never_read_counts_one_shard():
    mesh = jax.make_mesh((8,), ("rows",), (jax.sharding.AxisType.Auto,))
    x = X.update(sharding=NamedSharding(mesh, PartitionSpec("rows")))
    report = ag.compile(lambda x, unread: -x).explain(x, x)
    assert report.memory["other arguments"] == 2 * ACTIVATION // 8
    assert report.peak_bytes == 3 * ACTIVATION // 8


def test_step_that_writes_a_ref():
    total = jax.new_ref(jnp.zeros(W.shape))

    def step(w):
        total[...] += w
        return -w

    report = ag.compile(step).explain(W)
    assert report.memory["other arguments"] == report.memory["results"] == WEIGHT
    assert report.memory["captured arrays"] == WEIGHT


@pytest.mark.parametrize("args", [(), (X,), (f32(0),)])
def test_step_that_computes_nothing(args, tmp_path):
    report = ag.compile(lambda *args: args).explain(*args)
    assert report.memory["other arguments"] == report.peak_bytes == sum(4 * x.size for x in args)
    assert show_bytes(report.peak_bytes) in str(report)
    assert "<svg" in report.html(tmp_path / "page.html").read_text(encoding="utf-8")


def wide(w, x):
    first = x @ w
    second = jnp.sin(first) @ w.T
    return jnp.sin(second).sum()


@pytest.mark.parametrize("trips", [1, 5])
def test_kept_and_recomputed_bytes_by_line(trips):
    def report(fn):
        looped = lambda w, xs: lax.map(functools.partial(fn, w), xs).sum()
        return ag.compile(ag.grad(looped)).explain(f32(256, 1024), f32(trips, 128, 256))

    first = f"{show_bytes(trips * 128 * 1024 * 4)} ", line(wide, "first =")
    kept, recomputed = report(ag.no_recompute(wide)), report(ag.recompute(wide))
    assert any(row.startswith(first[0]) for row in section(kept, "Kept")[1:])
    assert not section(kept, "Recomputed")
    assert any(row.startswith(first[0]) for row in section(recomputed, "Recomputed")[1:])
    assert any(first[1] in row for row in section(recomputed, "Recomputed"))
    assert not any(first[1] in row for row in section(recomputed, "Kept"))
    # Two of the five matmuls are recomputed, or two of seven with the unread forward pass.
    assert 20 <= int(re.search(r"(\d+)% of the time", str(recomputed))[1]) <= 50


def test_plan_says_what_it_saves(plain, planned):
    assert f"({show_bytes(plain.peak_bytes)} with no budget)" in str(planned).splitlines()[0]
    assert f"saves {show_bytes(plain.peak_bytes - planned.peak_bytes)} " in str(planned)
    assert line(block, "hidden =") in " ".join(section(planned, "Recomputed"))
    assert "no budget was given" in str(plain)


def pairs(x):
    scores = x @ x.T
    return jnp.tanh(scores) @ x


def test_largest_tensor_and_its_chunks():
    x, scores = f32(1024, 16), line(pairs, "scores =")
    largest = section(ag.compile(pairs).explain(x), "Largest")
    assert f"4.0 MiB f32[1024,1024] dot_general {scores} scores = x @ x.T" in largest
    chunked = section(ag.compile(pairs, memory_budget="2MiB").explain(x), "Chunked")[1]
    slices = int(re.search(r"f32\[1024,1024\] in (\d+) ", chunked)[1])
    assert slices > 2 and chunked.startswith(show_bytes(2**22 * (1 - 1 / slices)))


def test_any_depth_fits_one_screen(planned):
    deep = explained(40, block=ag.cell(block))
    for report in (planned, deep):
        lines = str(report).splitlines()
        assert len(lines) <= 50 and max(map(len, lines)) <= 100
    for title, row in [("Execution order", r"(39|40) x .*"), ("Shared cells", r"(39|40) calls .*")]:
        assert re.search(row + line(block, "hidden ="), "\n".join(section(deep, title)))
    assert f"of {deep.executables} executables" in section(deep, "Execution order")[0]
    assert re.search(r"capture \d.* opt_a \d.* XLA \d", " ".join(section(deep, "Compile time")))


@pytest.mark.parametrize(
    ("launches", "expected"),
    [
        ("", ""),
        ("abc", "1a 1b 1c"),
        ("affffhbubububa", "1a 4f 1h 3bu 1b 1a"),
        ("aabaabaab", "3aab"),
    ],
)
def test_repeats_are_folded(launches, expected):
    runs = [f"{n}{launches[start : start + period]}" for start, period, n in folded(launches)]
    assert " ".join(runs) == expected


def test_stages(plain):
    assert " = J(" in plain.ir("capture") and " = J(" not in plain.ir()
    assert f"# {line(block, 'hidden =')}" in plain.ir(plain.stages[0])
    with pytest.raises(ValueError, match="no stage 'opt'.*opt_a"):
        plain.ir("opt")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.elements if attribute in attrs]


def test_page_is_offline_and_its_links_reach_source_lines(plain, planned, tmp_path):
    html = planned.html(tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    page = Page(html)
    assert f"Before planning: {show_bytes(plain.peak_bytes)}" in page.text
    assert f"After planning: {show_bytes(planned.peak_bytes)}" in page.text
    assert not page.values("src") and not re.search(r"url\(|@import|<script|<link", html)
    assert set(page.values("href")) <= {f"#{id}" for id in page.values("id")}
    where = line(block, "hidden =")
    (target,) = set(re.findall(rf'href="#([^"]*)">{where}</a></b> +v\d+: [^<]* = tanh', html))
    assert re.search(rf'id="{target}".*?</span>', html)[0].endswith("w[&quot;up&quot;])</span>")
    for group in {stage.name.partition(".")[0] for stage in planned.stages}:
        assert f"<summary>{group} " in html


HOSTILE = """a</pre></title><evil a='"'>&amp;"""


def test_names_and_source_stay_text(tmp_path):
    file = tmp_path / "<evil>&.py"
    file.write_text(f"def fn(x):\n    return (x @ x) @ x  # {HOSTILE}\n")
    fn = runpy.run_path(str(file))["fn"]
    count = ag.Parameter(0, f"{HOSTILE}\n\x1b[2J")

    def step(batch):
        count.assign_add(1)
        return cell(cell(batch[HOSTILE]))

    step.__name__ = fn.__name__ = HOSTILE
    cell = ag.cell(fn)
    report = ag.compile(step).explain({HOSTILE: W})
    html = report.html(tmp_path / "report.html").read_text(encoding="utf-8")
    ((tag, frame),) = Page(report._repr_html_()).elements
    assert tag == "iframe" and "sandbox" in frame
    for page in (Page(html), Page(frame["srcdoc"])):
        assert "evil" not in {tag for tag, _ in page.elements}
        for text in (f"{HOSTILE}: peak", f"def {HOSTILE}(", f"# {HOSTILE}", "<evil>&.py:2"):
            assert text in page.text
        assert f"1 Parameter{HOSTILE}" in page.text and "batch[" in page.text
    assert all(row.isprintable() for row in str(report).split("\n"))
