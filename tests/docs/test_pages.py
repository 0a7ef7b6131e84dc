"""The manual's code runs, and prints what the pages show. `make docs` checks the links."""

import re

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    names = {"__name__": "page"}
    # A block of text directly after a block of code is that code's output.
    for block in re.finditer(
        r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", text, re.M | re.S
    ):
        code = (
            "\n" * text.count("\n", 0, block.start(1)) + block[1]
        )  # Keep the page's line numbers.
        exec(compile(code, page, "exec", dont_inherit=True), names)
        printed = capsys.readouterr().out
        assert block[2] in (None, printed)
