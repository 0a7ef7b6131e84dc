"""The manual and the examples run, and cover every public name."""

import importlib
import inspect
import re

import numpy as np
import pytest

from tests.support import ROOT, finish, import_nnx, start_python

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["gradxform", *(f"gradxform.{m}" for m in ("augment", "layers", "study", "plot"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    exec(compile(code, page.name, "exec", dont_inherit=True), {"__name__": "page"})
    for link in re.findall(r"\]\(([\w./-]+\.(?:md|png|py))[#)]", text):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_an_example_and_a_place_in_the_reference(module):
    module = importlib.import_module(module)
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for name in module.__all__:
        assert ">>>" in inspect.getdoc(getattr(module, name)), name
        assert re.search(rf"`{name}[(`]", reference), name


def test_importing_loads_no_optional_dependency():
    loaded = finish(start_python("-c", "import sys, gradxform.study; print(*sys.modules)")).split()
    assert not {"flax", "matplotlib", "sklearn", "tqdm"} & set(loaded)


def run_example(name, folder):
    output = finish(start_python("-m", f"examples.{name}", cwd=folder))
    return output, [float(number) for number in re.findall(r"([\d.]+)%", output)]


def test_every_optimizer_in_the_demo_reaches_95_percent(tmp_path):
    _, accuracies = run_example("demo", tmp_path)
    assert len(accuracies) == 10 and min(accuracies) >= 95
    assert (tmp_path / "output/demo.png").exists()


def test_the_llama_learns_with_a_share_of_the_state_on_each_device():
    output = finish(start_python("-m", "examples.llama", "--steps", 40))
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert first > 5 and last < 2.9  # a uniform guess scores 5.5, and the bytes' frequencies 3.2
    assert "Each of 4 devices holds 25%" in output


def test_the_nnx_example_resumes(tmp_path):
    import_nnx()
    run_example("flax_nnx", tmp_path)
    output, accuracies = run_example("flax_nnx", tmp_path)
    assert output.startswith("epoch 11, step 176") and min(accuracies) >= 95


def test_word_vectors_find_the_words_that_share_contexts(tmp_path):
    topics = [[f"{topic}{letter}" for letter in "abcdefgh"] for topic in ("sea", "sky", "land")]
    rng = np.random.default_rng(0)
    text = " ".join(word for _ in range(20) for topic in topics for word in rng.choice(topic, 400))
    (tmp_path / "text").write_text(text)
    arguments = "text", "--steps", 100, "--words", "seaa"
    output = finish(start_python("-m", "examples.word_vectors", *arguments, cwd=tmp_path))
    assert re.fullmatch(r"seaa: (sea\w, ){4}sea\w\n", output)
