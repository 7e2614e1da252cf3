"""The manual's examples run, its links lead somewhere, and its tables are the stored results."""

import re
from pathlib import Path

import pytest

from benchmarks import publish

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, request, monkeypatch, tmp_path):
    if "runtime_library" in code:
        request.getfixturevalue("onnx_library")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert "wg" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            words = [re.sub(r"[^\w -]", "", heading) for heading in headings]
            assert anchor in [heading.lower().replace(" ", "-") for heading in words]


def test_the_published_tables_are_the_stored_results():
    pages = [page.read_text() for page in publish.pages()]
    assert {"cpu.md", "gpu.md", "models.md"} <= {page.name for page in publish.pages()}
    assert [publish.with_tables(page) for page in pages] == pages
