import runpy
from pathlib import Path

import pytest


@pytest.mark.sweep
def test_the_demo_tells_its_story_on_one_screen_and_then_shows_the_ir(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["demo.py", "--ir"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    story, pairwise, _ = capsys.readouterr().out.split("--- Before fusion")
    assert len(story.splitlines()) <= 24 + 2 * story.count("of Inductor") and "braze." not in story
    assert "Fused into 1 kernel:\n    sub + sum + amax\n" in story
    assert story.count("Matches eager") == story.count("the speed of eager") == 2
    before, after = pairwise.split("After fusion")
    assert "braze.reduce" in before and "braze.reduce" not in after and "loc(" not in pairwise
