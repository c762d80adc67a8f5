"""No way of stopping a run loses work."""

import json
import os
import signal
import sys

import pytest

from reeltune.common.models import pipeline
from reeltune.common.run import Role, Run, TrainConfig, launch
from tests.launch import compare


def on_call(monkeypatch, owner, name, when, action):
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        if when(*args):
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, patched)


def in_step_1(role, step, *rest):
    return step == 1 and not role.probing


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_also_takes_the_output_away_saves(train, tmp_path, monkeypatch, number):
    """As Ctrl-C does to `recipe | tee log`. The loop's own `print` must survive it too."""
    reading, writing = os.pipe()
    monkeypatch.setattr(sys, "stdout", output := open(writing, "w"))  # noqa: SIM115
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

    def stop():
        os.close(reading)
        signal.raise_signal(number)
        print("a recipe's own line", flush=True)

    on_call(monkeypatch, Role, "update", in_step_1, stop)
    with pytest.raises(SystemExit) as stopped:
        train()
    signal.signal(signal.SIGHUP, before)
    output.close()
    assert stopped.value.code == 128 + number
    assert [path.name for path in compare.checkpoints(tmp_path / "run")] == ["step-000001"]


@pytest.mark.exhaustive
def test_under_nohup_a_hang_up_stops_nothing(train, monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    on_call(monkeypatch, Role, "update", in_step_1, lambda: signal.raise_signal(signal.SIGHUP))
    run = train()
    signal.signal(signal.SIGHUP, before)
    assert len(compare.metrics(run)) == 2


@pytest.mark.parametrize("steps", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_samples_that_a_stop_cut_short_are_made_by_the_resume(train, tmp_path, monkeypatch, capsys, steps):
    flags = f"--steps {steps} --sample-every 1 --sample-steps 3 --ema-decay 0.5"
    whole, samples = train(f"{flags} --output {tmp_path}/whole"), tmp_path / "run/samples/step-000001"
    capsys.readouterr()
    late_steps = []

    def stop():
        late_steps.append(1)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        on_call(patch, pipeline, "step_done", (samples / "00.mp4").exists, stop)
        train(flags)
    assert stopped.value.code == 143 and "Done" not in capsys.readouterr().out
    assert len(late_steps) == 1 and not (samples / "01.mp4").exists()  # it did not wait for the sample's end
    first = (samples / "00.mp4").stat().st_mtime_ns

    run = train(flags)
    compare.assert_identical(run, whole)
    assert (samples / "00.mp4").stat().st_mtime_ns == first
    found, wanted = ({p.relative_to(f): p.read_bytes() for p in f.glob("samples/*/*")} for f in (run, whole))
    assert found == wanted


def test_sigterm_outside_a_loop_unwinds_as_ctrl_c_does(monkeypatch, capsys):
    tidied = []

    def main(cfg):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            tidied.append(True)
            raise

    monkeypatch.setattr(sys, "argv", ["recipe.py"])
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stopped:
        launch(main, TrainConfig)
    assert tidied and stopped.value.code == 143 and "SIGTERM" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_run_says_what_its_pauses_cost_and_where_its_time_went(train, monkeypatch, capsys):
    now, steps = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def spend(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds)

    on_call(monkeypatch, Role, "update", lambda role, *_: not role.probing, spend(20))
    on_call(monkeypatch, pipeline, "step_done", lambda: steps.append(1) or True, spend(1))
    on_call(monkeypatch, Run, "_begin", lambda run: True, spend(4))
    run = train("--steps 3 --sample-every 2 --sample-steps 3")
    said = capsys.readouterr().out
    assert len(steps) == 3 * 2 * 3 and "Making samples: 2 now, 4 later" in said
    assert "Samples took 6.0 s; at that rate 12 s for the 2 to come" in said
    assert "Time: 82 s in all; steps 60 s (73%), samples 18 s (22%), loading 4.0 s (5%)" in said
    assert "73%" in (run / "report.html").read_text()
    train("--steps 4")
    assert json.loads((run / "timing.json").read_text())["seconds"]["steps"] == 80
