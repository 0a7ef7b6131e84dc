"""Every public name is documented, and importing the package needs no extra."""

import importlib
import inspect
import re

import pytest

import gradxform as gx
from tests.support import ROOT, finish, start_python

SUBMODULES = [f"gradxform.{name}" for name in ("augment", "layers", "study", "plot")]


@pytest.mark.parametrize("module", ["gradxform", *SUBMODULES])
def test_every_public_name_has_an_example(module):
    module = importlib.import_module(module)
    assert [x for x in module.__all__ if ">>>" not in inspect.getdoc(getattr(module, x))] == []


def test_the_api_pages_list_every_public_name():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").iterdir())
    listed = re.findall(r"^\.\. auto\w+:: (\S+)$", pages, re.MULTILINE)
    assert {*gx.__all__, *SUBMODULES} - set(listed) == set()


@pytest.mark.slow
def test_importing_loads_no_optional_dependency():
    loaded = finish(start_python("-c", "import sys, gradxform.study; print(*sys.modules)")).split()
    assert not {"flax", "matplotlib", "sklearn", "tqdm"} & set(loaded)
