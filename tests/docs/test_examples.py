"""The example programs run, and learn what they claim to."""

import re

import numpy as np
import pytest

from tests.support import finish, import_nnx, start_python

pytestmark = pytest.mark.slow


def run_example(name, folder):
    output = finish(start_python("-m", f"examples.{name}", cwd=folder))
    return output, [float(number) for number in re.findall(r"([\d.]+)%", output)]


def test_every_optimizer_in_the_demo_reaches_95_percent(tmp_path):
    _, accuracies = run_example("demo", tmp_path)
    assert len(accuracies) == 11 and min(accuracies) >= 95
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
