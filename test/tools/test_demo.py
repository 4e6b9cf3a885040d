import runpy
from pathlib import Path


def test_the_demo_runs_and_agrees_with_eager(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert out.count("Agrees with eager") == 2 and "loc(" not in out
    before, after = out.split("=====")[2].split("After fusion")
    assert "braze.reduce" in before and "braze.reduce" not in after
