"""A file is the user's exactly if its module is, however it was installed."""

import importlib.util
import json
import os
import sys
import types

import jax
import pytest

from anfgrad.ir import source


@pytest.mark.parametrize("module", [jax, jax.numpy, json, os, source, pytest])
def test_a_library(module):
    assert source.library_of(module.__name__)
    assert not source.is_users_file(module.__file__)


@pytest.mark.parametrize(
    "path",
    [
        __file__,
        "/env/lib/python3.11/site-packages/their_model/layers.py",
        "/project/flax/train.py",
        "/tmp/ipykernel_7/123.py",
        "<ipython-input-3-abc>",
    ],
)
def test_the_users_file(path):
    assert source.is_users_file(path)


@pytest.mark.parametrize("path", ["<string>", "<frozen importlib._bootstrap>"])
def test_a_file_that_cannot_be_opened_is_never_named(path):
    assert not source.is_users_file(path)


def test_the_running_line_skips_an_editable_library(tmp_path, monkeypatch):
    (tmp_path / "lineax").mkdir()
    (file := tmp_path / "lineax" / "__init__.py").write_text("def call(f):\n    return f()\n")
    spec = importlib.util.spec_from_file_location("lineax", file)
    monkeypatch.setitem(sys.modules, "lineax", library := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(library)
    assert not source.is_users_function(library.call)
    assert library.call(source.here) == f"{__file__}:{sys._getframe().f_lineno}"
    assert source.is_users_file(str(tmp_path / "lineax_examples" / "train.py"))


def test_a_users_module_may_shadow_a_standard_one(tmp_path, monkeypatch):
    shadow = types.SimpleNamespace(__file__=str(tmp_path / "colorsys.py"))
    monkeypatch.setitem(sys.modules, "colorsys", shadow)
    assert source.library_of("colorsys.of_the_user") is None
    assert source.is_users_file(shadow.__file__)
