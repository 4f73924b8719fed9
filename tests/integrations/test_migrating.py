import re

import pytest

from tests.test_docs import DOCS, run_page


def test_the_snippets_run():
    variables, _ = run_page("migrating.md")
    assert variables["out"].shape == (2, 8, 100, 64)


@pytest.mark.parametrize("page", ["migrating.md", "integrations.md"])
def test_links_resolve(page):
    for link in re.findall(r"\]\((.+?)\)", (DOCS / page).read_text("utf-8")):
        assert (DOCS / link).exists(), link
