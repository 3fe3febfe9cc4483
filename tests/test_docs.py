"""The manual's Python examples run, and its links lead somewhere."""

import re

import h100
import manual
import pytest

PAGES = manual.pages()


def name(page):
    return page.relative_to(manual.ROOT).as_posix()


def marked(page):
    downloads = "from_pretrained" in manual.examples(page)
    compiles = "compile_for(" in manual.examples(page)
    is_slow = downloads or page.name in ("model.md", "switch.md", "tensor-parallel.md")
    marks = [pytest.mark.slow] * is_slow + [pytest.mark.every_jax] * compiles
    return pytest.param(page, id=name(page), marks=marks)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if manual.examples(page)])
def test_examples(page, tmp_path):
    printed = manual.assert_runs(manual.examples(page), tmp_path)
    # Such an example prints any RuntimeError, as it must where the CUDA plugin is missing.
    if "compile_for(" in manual.examples(page) and not h100.missing():
        assert "temp_size_in_bytes" in printed, printed


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
