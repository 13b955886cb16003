"""What ships, and which folder may import which."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

import anfgrad as ag

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "ir": set(),
    "ad": {"ir"},
    "tracer": {"ir"},
    "backend_xla": {"ir"},
    "passes": {"ad", "ir"},
}
SOURCE_FOLDERS = ["anfgrad", *MAY_IMPORT]
# Within anfgrad/, each may import those before it, the folders above, and two options' classes.
UPPER_FOLDERS = ["compiler", "report", "runtime", "dispatch"]


def python_files(folder):
    """The files of a top-level folder. Symlinked folders are not followed."""
    walk = os.walk(ROOT / folder)
    return [Path(top, name) for top, _, names in walk for name in names if name.endswith(".py")]


def installed_path(file):
    relative = file.relative_to(ROOT)
    return "anfgrad" / relative if relative.parts[0] in MAY_IMPORT else relative


def imports(file):
    """Every name that a file imports, at any depth, as a list of its absolute dotted parts."""
    package = ".".join(installed_path(file).parent.parts)
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


def offending_imports(folder, offends):
    return [
        f"{file.relative_to(ROOT)} imports {'.'.join(parts)}"
        for file in python_files(folder)
        for parts in imports(file)
        if offends(parts)
    ]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    allowed = [["anfgrad", name] for name in (folder, *MAY_IMPORT[folder])]
    ours = {"anfgrad", "benchmarks", "examples", "tests"}
    assert (
        offending_imports(folder, lambda parts: parts[0] in ours and parts[:2] not in allowed) == []
    )


@pytest.mark.parametrize("folder", UPPER_FOLDERS)
def test_the_upper_folders_import_downwards(folder):
    below = UPPER_FOLDERS[: UPPER_FOLDERS.index(folder) + 1]
    allowed = {*MAY_IMPORT, *below, "padding", "parallel"}
    offends = lambda parts: parts[0] == "anfgrad" and allowed.isdisjoint(parts[1:2])
    assert offending_imports(f"anfgrad/{folder}", offends) == []


def test_no_modules_import_each_other_in_a_circle():
    files = {
        installed_path(file).with_suffix("").parts: file
        for folder in SOURCE_FOLDERS
        for file in python_files(folder)
    }

    def module(parts):
        candidates = ((*parts[:n], *end) for n in (None, -1) for end in ((), ("__init__",)))
        return next((name for name in candidates if name in files), None)

    needs = {name: set(filter(None, map(module, imports(file)))) for name, file in files.items()}
    assert ("anfgrad", "ir", "graph") in needs["anfgrad", "ir", "ops"]
    graphlib.TopologicalSorter(needs).prepare()  # Its error names a circle.


def test_each_file_at_the_top_defines_a_public_name():
    defining = {getattr(ag, name).__module__ for name in ag.__all__}
    at_the_top = {f"anfgrad.{file.stem}" for file in (ROOT / "anfgrad").glob("*.py")}
    assert at_the_top - defining == {"anfgrad.__init__"}


@pytest.mark.parametrize("folder", [*SOURCE_FOLDERS, "benchmarks", "examples", "tests"])
def test_imports_use_public_names(folder):
    def offends(parts):
        private = any(part.startswith("_") and not part.endswith("__") for part in parts)
        # `import ir` works in a checkout, as a second copy of the module, and fails in a wheel.
        return parts[0] in MAY_IMPORT or (parts[0] in ("jax", "jaxlib") and private)

    assert offending_imports(folder, offends) == []


def run_python(code, cwd):
    command = [sys.executable, "-E", "-c", code]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A wheel built from a copy of the checkout, so that the build leaves nothing behind."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in [*SOURCE_FOLDERS, "benchmarks", "examples", "tests"]:
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True)
    for file in [ROOT / "pyproject.toml", *ROOT.glob("README*"), *ROOT.glob("LICENSE*")]:
        shutil.copy(file, copy)
    run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", copy)
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as archive:
        yield archive


def test_wheel_holds_all_source_under_one_import_name(wheel):
    source = [file for folder in SOURCE_FOLDERS for file in python_files(folder)]
    expected = {installed_path(file).as_posix() for file in source} | {"anfgrad/py.typed"}
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert expected <= shipped
    assert {name.split("/")[0] for name in shipped} == {"anfgrad"}


def test_wheel_runs_without_the_optional_libraries(wheel, tmp_path):
    wheel.extractall(tmp_path)
    code = """
import importlib, pkgutil, sys
sys.modules.update(flax=None, equinox=None, tqdm=None)  # Importing any of these now fails.
import anfgrad as ag
for module in pkgutil.walk_packages(ag.__path__, "anfgrad."):
    print(importlib.import_module(module.name).__file__)
print(ag.compile(ag.grad(lambda x: x**3))(2.0))
"""
    *files, slope = run_python(code, tmp_path).splitlines()
    assert {Path(file).relative_to(tmp_path).parts[1] for file in files} >= set(MAY_IMPORT)
    assert float(slope) == 12.0
