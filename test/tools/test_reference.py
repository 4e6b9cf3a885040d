from pathlib import Path

from braze.tools import reference


def test_the_generated_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "dialect.md"
    assert page.read_text(encoding="utf-8") == reference.page(), "run `make docs`"
