import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reeltune.common import data
from reeltune.common.run import report

MARKUP = '<b id="injected">bold</b> & "quoted" </table><script>document.title = "ran"</script> 猫'
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, text):
        self.text += text

    def values(self, tag, attribute):
        return [attrs[attribute] for name, attrs in self.tags if name == tag]

    def points(self, tag):
        return [[tuple(map(float, p.split(","))) for p in line.split()] for line in self.values(tag, "points")]


def log(folder, rows):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def add_sample(folder, step, index, caption):
    video = folder / "samples" / f"step-{step:06d}" / f"{index:02d}.mp4"
    video.parent.mkdir(parents=True, exist_ok=True)
    data.write_video(video, torch.full((5, 32, 48, 3), 40 * index + step % 100, dtype=torch.uint8), 16)
    video.with_suffix(".txt").write_text(caption, encoding="utf-8")


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "<i>run #1?"
    folder.mkdir()
    rows = [{"step": s, "loss": 1 / s, "grad_norm": 2, "seconds": 0.5, "memory_gib": 3} for s in range(1, 21)]
    rows[-1] |= {"val_loss": 0.25, "<u>own</u>": 1}
    log(folder, rows)
    (folder / "metrics_step0.json").write_text('{"step": 0, "val_loss": 0.75}')
    (folder / "config.yaml").write_text(f"negative_prompt: {MARKUP}\n", encoding="utf-8")
    for step in (0, 20):
        add_sample(folder, step, 0, "a plain caption")
        add_sample(folder, step, 1, MARKUP)
    return folder


def test_an_empty_folder_has_a_report(tmp_path):
    assert "No step has been logged" in Page(report.write(tmp_path)).text


def test_curves_show_the_logged_values(run):
    page = Page(report.write(run))
    titles = ["Loss", "Held-out loss", "Gradient norm", "Step time (s)", "Memory (GiB)", "<u>own</u>"]
    assert page.values("svg", "aria-label") == [f"{title} by step" for title in titles]
    loss, held_out = page.points("polyline")[:2]
    heights = [(loss[-1][1] - y) / (loss[-1][1] - loss[0][1]) for _, y in loss]
    assert heights == pytest.approx([(1 / s - 1 / 20) / (1 - 1 / 20) for s in range(1, 21)], abs=1e-3)
    assert len(held_out) == 2 and held_out[0][1] < held_out[1][1]  # from step 0, and falling


def test_a_long_run_keeps_its_spike_and_stays_small(tmp_path):
    log(tmp_path, ({"step": s, "loss": 1e4 if s == 7777 else 1.0} for s in range(1, 20_000)))
    path = report.write(tmp_path)
    assert path.stat().st_size < 20_000
    assert sum(y == 10 for _, y in Page(path).points("polygon")[0]) == 1


def test_bad_steps_are_counted_and_half_a_line_is_skipped(tmp_path):
    lines = ['{"step": 1, "loss": 1}', '{"step": 2, "loss": null}', '{"step": 3, "loss": NaN}', '{"step": 4, "lo']
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    assert "not finite at 2 of 3 steps" in Page(report.write(tmp_path)).text


def test_many_sampled_steps_keep_the_first_and_last(tmp_path):
    for step in range(0, 200, 10):
        add_sample(tmp_path, step, 0, "a caption")
    videos = Page(report.write(tmp_path)).values("video", "src")
    assert (len(videos), videos[0], videos[-1]) == (8, "samples/step-000000/00.mp4", "samples/step-000190/00.mp4")


def test_thousands_of_samples_are_all_linked_and_few_play(tmp_path):
    for step in range(8):
        (folder := tmp_path / f"samples/step-{step:06}").mkdir(parents=True)
        for index in range(120):
            (folder / f"{index:02}.mp4").touch()
    page = Page(report.write(tmp_path))
    playing, linked = page.values("video", "src"), page.values("a", "href")
    assert len(playing) == 48 and len({*playing, *linked}) == 960 and linked[-1].endswith("/119.mp4")


def test_a_changed_prompt_gets_its_own_row(tmp_path):
    add_sample(tmp_path, 0, 0, "before")
    add_sample(tmp_path, 5, 0, "after")
    assert Page(report.write(tmp_path)).values("th", "scope").count("row") == 2


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(width=32), min_size=1, max_size=200))
def test_any_values_stay_inside_the_plot(tmp_path, values):
    log(tmp_path, ({"step": step, "loss": value} for step, value in enumerate(values, 1)))
    page = Page(report.write(tmp_path))
    assert all(0 <= x <= 360 and 0 <= y <= 180 for line in page.points("polyline") for x, y in line)


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
def test_in_a_browser_videos_load_plots_show_and_markup_stays_text(run, tmp_path):
    report.write(run)
    moved = run.rename(tmp_path / "moved #2")  # links are relative
    probe = tmp_path / "probe.html"
    probe.write_text(
        f"""<meta charset="utf-8"><iframe width="1200" height="2000" src="{(moved / "report.html").as_uri()}"></iframe>
        <output></output><script>onload = () => {{
          const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
          document.querySelector("output").textContent = JSON.stringify({{
            heading: all("h1")[0].textContent,
            captions: all("th[scope=row]").map((cell) => cell.textContent),
            injected: all("#injected, script, i, u").length,
            videos: all("video").map((video) => [video.videoWidth, video.videoHeight]),
            places: all("video").map((video) => video.getBoundingClientRect()).map((box) => [box.x, box.y]),
            curves: all("polyline").map((line) => line.getBoundingClientRect().width),
          }});
        }}</script>"""
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=180).stdout
    seen = json.loads(html.unescape(re.search("<output>(.*?)</output>", dom)[1]))

    assert seen["heading"] == run.name and seen["captions"] == ["a plain caption", MARKUP] and seen["injected"] == 0
    assert seen["videos"] == [[48, 32]] * 4
    (x0, y0), (x1, y1), (x2, y2), _ = seen["places"]
    assert x0 == x2 < x1 and y0 == y1 < y2  # steps side by side, prompts below one another
    assert len(seen["curves"]) == 6 and min(seen["curves"][:5]) > 200
