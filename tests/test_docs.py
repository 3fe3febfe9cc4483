"""The manual's Python examples run, and its links lead somewhere."""

import re

import manual
import pytest

PAGES = manual.pages()


def name(page):
    return page.relative_to(manual.ROOT).as_posix()


def marked(page):
    downloads = "from_pretrained" in manual.examples(page)
    return pytest.param(page, id=name(page), marks=[pytest.mark.slow] * downloads)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if manual.examples(page)])
def test_examples(page, tmp_path):
    manual.assert_runs(manual.examples(page), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
