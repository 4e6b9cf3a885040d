"""Timed reports, the saved page, and kernels' names in torch's profiler."""

import importlib.util
import os
import shutil
from html.parser import HTMLParser

import pytest
import torch
from support import assert_same, compile_afresh

import braze
from braze.dialects.mlir import text
from braze.frontend.report import changes, lifetimes
from braze.runtime.kernels.floors import kernel_load

MARKUP = """</code><img src=x onerror="document.title='run'"><script>document.title='run'</script> &amp; é"""
SOURCE = f"""import torch
def f(x, w):
    y = (x @ w).softmax(-1)  # {MARKUP}
    y = (y @ w).tanh() @ w
    return torch.special.airy_ai(y) + 1
"""


@pytest.fixture(autouse=True)
def natively(monkeypatch):
    monkeypatch.setenv("BRAZE_OPTIONS", "products=library")


@pytest.fixture
def page(tmp_path, device):
    path = tmp_path / '<img src="x"> (&).py'
    path.write_text(SOURCE, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("users_model", path)
    spec.loader.exec_module(model := importlib.util.module_from_spec(spec))
    with braze.explain(timed=True) as report:
        compile_afresh(model.f)(torch.randn(40, 32, device=device), torch.randn(32, 32, device=device))
    report.save(tmp_path / "report.html")
    return tmp_path / "report.html"


class Outline(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for own, value in self.attributes if own == name]


def test_the_page_stands_alone_and_keeps_users_text_as_text(page):
    outline = Outline(page)
    assert MARKUP in outline.text and '<img src="x"> (&).py' in outline.text
    assert not outline.tags & {"script", "img", "link"} and not outline.values("src")
    assert len(set(outline.values("id"))) == len(outline.values("id"))
    assert {link.removeprefix("#") for link in outline.values("href")} == set(outline.values("id")) - {"summary"}
    for fact in ("braze_softmax", "aten.mm (library)", "aten.special_airy_ai (fallback)", "floor, us", "f32[40, 32]"):
        assert fact in outline.text


def test_reports_with_little_to_show(tmp_path, device):
    with braze.explain() as report:
        report.save(tmp_path / "empty.html")
        compile_afresh(eval("lambda x: x.t()"))(torch.ones(2, 3, device=device))
        compile_afresh(eval("lambda x: x[:0] + 1"), dynamic=True)(torch.ones(2, 3, device=device))
        compile_afresh(eval("lambda x: x + 1"), simulate="sm_90")(torch.ones(2, 3))
    report.save(str(tmp_path / "little.html"))
    assert "compiled no graph" in Outline(tmp_path / "empty.html").text
    assert ".entry braze_add" in Outline(tmp_path / "little.html").text


def test_timing_changes_no_result(device):
    def f(total, rows, x):
        return total.index_add_(0, rows, x * 2).sum(1)

    args = torch.zeros(1000, 8, device=device), torch.tensor([3, 3, 5], device=device), torch.ones(3, 8, device=device)
    want = f(args[0].clone(), *args[1:])
    with braze.explain(timed=True) as report:
        assert_same(compile_afresh(f)(*args), want)
    (graph,) = report.graphs
    assert graph.timings.keys() == graph.executor.module.kernels.keys()
    assert all(us > 0 and floor > 0 for us, floor in graph.timings.values()) and " us, floor " in str(report)
    moved = [kernel_load(graph.executor.module, name, {}).bytes for name in graph.timings]
    # The update is sure to touch only one row of the thousand.
    assert moved == [3 * 8 + (3 + 1) * 8 * 4, 1000 * 8 * 4 + 1000 * 4]


def test_the_chart_shows_who_shares_a_block(device):
    with braze.explain() as report:
        compile_afresh(lambda x: ((x @ x).tanh() @ x).tanh())(torch.ones(8, 8, device=device))
    chart = lifetimes.chart(report.graphs[0].executor.module)
    assert [held for _, held in chart.columns] == [256, 256, 512, 256]
    assert [[(bar.first, bar.end, bar.is_output) for bar in bars] for _, bars in chart.rows] == [
        [(0, 1, False), (1, 3, False)],
        [(2, 3, False), (3, 4, True)],
    ]


def test_changes_ignore_locations_and_renumbering():
    first = '%0 = a() loc("f(.py":1:1)\n%1 = b(%0) {note = " loc(x)"} loc("op"("g)":2:1))\n'
    second = '%0 = new() loc(unknown)\n%1 = a()\n%2 = b(%1) {note = " loc(x)"}\n'
    assert text.without_locations(first) == '%0 = a()\n%1 = b(%0) {note = " loc(x)"}\n'
    _, changed, unchanged = changes.of_stages({"one": first, "two": second, "three": second})
    assert [changed.lines(mark) for mark in ("added", "removed", "same")] == [1, 0, 2] and unchanged.runs == []


def test_kernels_are_named_in_the_profiler(device):
    compiled, x = compile_afresh(lambda x: x.softmax(-1)), torch.ones(4, 64, device=device)
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x).cpu()
    assert "braze_softmax" in {event.name for event in profile.events()}


@pytest.mark.browser
def test_the_page_in_a_browser(page):
    from playwright.sync_api import expect, sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "put chromium on PATH, or its path in CHROMIUM"
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"]).new_page()
        requests, messages = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: messages.append(message.text))
        tab.goto(page.as_uri())
        assert (tab.title(), requests, messages) == ("Braze report", [page.as_uri()], [])

        tab.locator(".listing").get_by_text("0: braze_softmax").click()
        expect(tab.locator(":target")).to_contain_text("aten._softmax")
        tab.locator(":target").get_by_text("3", exact=True).click()
        expect(tab.locator(":target")).to_contain_text(MARKUP)

        fusion = tab.locator("details.stage", has_text="fuse-elementwise:")
        expect(fusion.locator("pre")).to_be_hidden()
        fusion.locator("summary").click()
        expect(fusion.locator("pre .removed").last).to_be_visible()
        assert "braze.reduce" in "".join(fusion.locator("pre .removed").all_inner_texts())

        track = tab.locator(".block").first.bounding_box()
        for bar in (bar.bounding_box() for bar in tab.locator(".block div").all()):
            assert bar["width"] > 10 and track["x"] <= bar["x"] <= track["x"] + track["width"] - bar["width"] + 1
        tab.set_viewport_size({"width": 480, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= 480


@pytest.mark.sweep
def test_the_page_of_thirty_layers_is_small(tmp_path, device):
    layers = [torch.nn.TransformerEncoderLayer(16, 2, 32, device=device, norm_first=True) for _ in range(30)]
    options = {"simulate": "sm_90"} if device == "cpu" else {}
    with braze.explain() as report:
        compile_afresh(torch.nn.Sequential(*layers), **options)(torch.randn(4, 2, 16, device=device)).sum().backward()
    report.save(page := tmp_path / "report.html")
    assert page.stat().st_size < 2e6 and "lines like earlier ones" in page.read_text()
