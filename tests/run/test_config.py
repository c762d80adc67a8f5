import errno
import re
import sys
from dataclasses import fields, replace

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from recipes import causal_forcing, dmd_distill, wan_lora
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.run import TrainConfig, cli, launch


@pytest.fixture(scope="module")
def spec(tiny_wan):
    return wan.read_spec(str(tiny_wan), None)


def parse(folder, text, flags=""):
    (folder / "flags.yaml").write_text(text)
    return cli.parse(TrainConfig, ["--config", str(folder / "flags.yaml"), *flags.split()])


def test_flags_beat_the_file_which_beats_the_model_which_beats_the_defaults(tmp_path, spec):
    spec = replace(spec, defaults={"lr": 0.5, "steps": 5, "rank": 2, "seed": 7, "betas": [0.5, 0.6], "foreign": 1})
    cfg = parse(tmp_path, "lr: 3e-1\nsteps: 3\nfull: true\nrank: 32", "--lr=0.0001 --no-full").for_model(spec)
    assert (cfg.lr, cfg.full) == (1e-4, False)  # flags, although they equal the defaults
    assert (cfg.steps, cfg.rank) == (3, 32)
    assert (cfg.seed, cfg.betas, cfg.height) == (7, (0.5, 0.6), spec.height)
    assert cfg.weight_decay == TrainConfig.weight_decay


def test_a_tilde_is_home_in_paths_but_not_in_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "flags.yaml").write_text("output: ~/run\ntrigger: ~/word")
    cfg = cli.parse(TrainConfig, ["--config=~/flags.yaml", "--init-lora=~/style"])
    assert (cfg.output, cfg.init_lora, cfg.trigger) == (tmp_path / "run", tmp_path / "style", "~/word")


def test_a_model_suggests_by_recipe_and_for_the_demo(spec):
    spec = replace(spec, defaults={"lr": 0.5, "distil": {"lr": 0.25}, "demo": {"holdout": 8}})
    assert (TrainConfig().for_model(spec).lr, TrainConfig().for_model(spec, "distil").lr) == (0.5, 0.25)
    assert (TrainConfig().for_model(spec).holdout, TrainConfig(data=("mine",)).for_model(spec).holdout) == (8, 0)


@given(
    st.builds(
        TrainConfig,
        lr=st.floats(1e-12, 10),
        full=st.booleans(),
        seed=st.integers(-5, 2**40),
        alpha=st.none() | st.floats(0.1, 64),
        betas=st.tuples(st.floats(0, 0.99), st.floats(0, 0.99)),
        negative_prompt=st.text() | st.sampled_from(["--steps", "true", "None", "1e3", "a: b", "色调艳丽", "x=y"]),
        lora_targets=st.none() | st.sampled_from([("to_q",), ("to_q", "ffn.net.2")]),
        data=st.sampled_from([(), ("a/b",), ("a b", "c")]),
    )
)
def test_a_runs_settings_feed_config(tmp_path_factory, cfg):
    text = yaml.safe_dump(cfg.settings(), allow_unicode=False)
    assert parse(tmp_path_factory.mktemp("config"), text).settings() == cfg.settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: 1", "unknown key `learning_rate`"),
        ("grad-acum: 2", "Did you mean `grad_accum`"),
        ("given: [lr]", "unknown key"),
        ("- lr", "one `flag: value` a line"),
        ("lr: [", "cannot be read as YAML"),
        ("trigger: {a: b}", "must be a value or a list"),
        ("grad_accum: 1\nlr: 1\ngrad-accum: 2", "`grad_accum` is set twice, on lines 1 and 3"),
        ("trigger: [word]", "must be one value"),
        ("steps:", "`steps` has no value"),
        ("distributed_type: FSDP", "accelerate launch --config_file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message) as error:
        parse(tmp_path, text)
    assert "flags.yaml" in str(error.value)


def test_a_value_of_the_wrong_type_names_flag_and_file(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        parse(tmp_path, "steps: many")
    message = capsys.readouterr().err
    assert stop.value.code == 2 and "--steps" in message and "flags.yaml" in message


@pytest.mark.parametrize(
    "flag",
    [
        *("--lr 0", "--lr nan", "--steps -1", "--rank 0", "--alpha 0", "--ema-decay 1", "--betas 0.9 1", "--eps 0"),
        *("--sp-size 0", "--timeout 0", "--save-every -2", "--sample-every -1", "--memory-gb 0", "--min-lr-ratio 2"),
        *("--max-grad-norm -1", "--keep-checkpoints -1", "--weight-decay inf", "--warmup-steps -1"),
    ],
)
def test_an_unusable_value_names_its_flag(spec, flag):
    with pytest.raises(UserError, match=flag.split()[0]):
        cli.parse(TrainConfig, flag.split()).for_model(spec)


@given(st.integers(1, 20), st.integers(1, 40), st.floats(0, 1))
def test_the_schedule_rises_linearly_then_follows_half_a_cosine(warmup, rest, floor):
    cfg = TrainConfig(steps=warmup + rest, warmup_steps=warmup, lr_schedule="cosine", min_lr_ratio=floor)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    optimizer.step()
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, rest, floor)
    wanted = torch.linspace(0, 1, warmup + 1, dtype=torch.float64)[1:].tolist()
    for _ in range(rest):
        wanted += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert [cfg.lr_factor(step) for step in range(1, cfg.steps + 1)] == pytest.approx(wanted)
    assert replace(cfg, lr_schedule="constant").lr_factor(cfg.steps) == 1


@pytest.mark.parametrize(
    ("error", "wanted"),
    [
        (UserError("mend --this\x1b[2J"), "error: mend --this\\x1b[2J\n"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has"), "--memory-gb"),
        (OSError(errno.ENOSPC, "No space left on device"), "Make room"),
    ],
)
def test_launch_turns_a_users_problem_into_a_short_message(monkeypatch, capsys, error, wanted):
    def main(cfg):
        raise error

    monkeypatch.setattr(sys, "argv", ["recipe.py"])
    with pytest.raises(SystemExit) as stop:
        launch(main, TrainConfig)
    assert stop.value.code == 1 and wanted in capsys.readouterr().err


def test_launch_leaves_a_bug_its_traceback(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["recipe.py"])
    with pytest.raises(ZeroDivisionError):
        launch(lambda cfg: 1 / 0, TrainConfig)


def test_a_missing_file_is_called_missing(tmp_path):
    with pytest.raises(UserError, match=r"absent.yaml: no such file"):
        cli.parse(TrainConfig, ["--config", str(tmp_path / "absent.yaml")])


@pytest.mark.parametrize("recipe", [wan_lora, dmd_distill, causal_forcing])
def test_help_lists_each_flag_once_and_opens_with_the_model(recipe, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.parse(recipe.Config, ["--lr", "1", "--help"])
    text = capsys.readouterr().out
    listed = re.findall(r"^\W --([\w-]+)", text, re.MULTILINE)
    assert stop.value.code == 0 and listed[0] == "model" and "A diffusers folder" in text
    assert sorted(listed) == sorted(f.name.replace("_", "-") for f in fields(recipe.Config) if f.name != "given")
    assert "None)" not in text


@given(st.lists(st.tuples(st.lists(st.sampled_from("abc"), min_size=1, max_size=3), st.booleans()), min_size=1))
def test_a_repeated_list_flag_keeps_every_value(groups):
    words = []
    for values, joined in groups:
        words += [f"--data={values[0]}"] if joined and len(values) == 1 else ["--data", *values]
        words += ["--betas", "0.1", str(len(values) / 10)]
    cfg = cli.parse(TrainConfig, [*words, "--lora-targets", "q", "--lora_targets", "k"])
    assert cfg.data == tuple(value for values, _ in groups for value in values)
    assert cfg.betas == (0.1, len(groups[-1][0]) / 10) and cfg.lora_targets == ("q", "k")


@pytest.mark.parametrize(
    "text", ["007", "0123", "1e3", "1.10", "no", "On", "12:30", "0x1F", "2024-01-01", "1_000", "="]
)
def test_text_in_a_file_stays_as_typed(tmp_path, text):
    cfg = parse(tmp_path, f"trigger: {text}\nnegative_prompt: {text}\ndata:\n- {text}")
    assert (cfg.trigger, cfg.negative_prompt, cfg.data) == (text, text, (text,))


def test_blank_values_numbers_and_sources_in_a_file(tmp_path):
    text = "negative_prompt:\ntrigger:\nrepeats:\nseed: 010\nmax_grad_norm: .inf\nfull: yes\n"
    cfg = parse(tmp_path, text + "data: [{path: a, trigger: 007}]")
    assert (cfg.negative_prompt, cfg.trigger, cfg.repeats) == ("", None, ())
    assert (cfg.seed, cfg.max_grad_norm, cfg.full, cfg.triggers()) == (10, float("inf"), True, ["007"])
    (tmp_path / "wide.yaml").write_text("trigger: 猫", encoding="utf-16")
    assert cli.parse(TrainConfig, [f"--config={tmp_path}/wide.yaml"]).trigger == "猫"
