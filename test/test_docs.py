"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.compiler._cache

from braze.dialects.reducers import REDUCERS
from braze.frontend.importer.rules import RULES
from braze.tools import cli, opt

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands(program):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRAZE_OPTIONS", "")
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    # A page that loads cache artifacts must neither pack those of earlier tests nor hand its own to other workers.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        yield


@pytest.mark.usefixtures("elsewhere")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python(page):
    torch.compiler.reset()
    with mock.patch.dict(RULES), mock.patch.dict(REDUCERS):
        exec("\n".join(blocks(page, "python")), {"__name__": "__main__"})


@pytest.mark.usefixtures("elsewhere")
def test_opt_tool():
    assert len(commands("opt-tool")) > 3
    for words in commands("opt-tool"):
        assert opt.main([word for word in words if word != "<"]) == 0, words


def test_the_braze_command_takes_the_flags_shown(monkeypatch):
    """Most of these take minutes or a GPU, so they are only parsed."""
    for module in cli.COMMANDS.values():
        monkeypatch.setattr(module, "run", lambda args: 0)
    assert len(commands("braze")) > 10 and not any(map(cli.main, commands("braze")))


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"(docs/{page})" not in PAGES["README.md"].read_text()] == ["README.md"]
