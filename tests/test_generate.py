"""generate.py with several prompts, seeds, strengths and checkpoints: each video is what a single call makes."""

import html.parser
import json
import shutil
from unittest.mock import Mock

import av
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from recipes import generate, hunyuan_lora, wan_lora
from reeltune import ASSETS
from reeltune.common.causal import stream
from reeltune.common.errors import UserError
from reeltune.common.models import inference, lora, ltx2, wan
from reeltune.common.run import checksums, cli
from reeltune.common.weights import hub
from tests import tiny

SIZE = "--frames 5 --height 32 --width 32"
TRAIN = f"{SIZE} --steps 2 --save-every 1 --rank 2 --lr 0.05 --sample-every 0 --eval-every 0"
MARKUP = '<script>alert("red")</script> & a square'


@pytest.fixture(scope="module")
def run(tiny_wan, clips, tmp_path_factory):
    output = tmp_path_factory.mktemp("generate") / "run"
    wan_lora.main(cli.parse(wan_lora.Config, f"--model {tiny_wan} --data {clips} --output {output} {TRAIN}".split()))
    return output


@pytest.fixture
def loads(monkeypatch):
    calls, load = [], inference.load
    monkeypatch.setattr(inference, "load", lambda *args: calls.append(load(*args)))
    return calls


def sample(flags, *words):
    generate.main(cli.parse(generate.Config, [*f"--steps 2 {flags}".split(), *words]))


def pixels(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.videos, self.texts = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.videos += [dict(attributes)["src"]] if tag == "video" else []

    def handle_data(self, text):
        self.texts.append(text)


def test_a_comparison_loads_once_and_equals_single_calls(run, tmp_path, loads, monkeypatch):
    monkeypatch.setattr(yaml, "safe_load", read_settings := Mock(wraps=yaml.safe_load))
    monkeypatch.setattr(checksums, "of_file", checksum := Mock(wraps=checksums.of_file))
    grid = f"--run {run} --checkpoints all --compare-strengths 0.5 1 --seed 3 --seed 4 --output {tmp_path}/grid.mp4"
    sample(grid, "--prompt", "a blue square", "--prompt", MARKUP)
    assert (len(loads), read_settings.call_count, checksum.call_count) == (1, 1, 2)  # one LoRA for each step
    page = Page(tmp_path / "grid/index.html")
    assert sorted(page.videos) == sorted(path.name for path in tmp_path.glob("grid/*.mp4"))
    assert len({pixels(tmp_path / "grid" / name).tobytes() for name in page.videos}) == 16
    assert MARKUP in page.texts and "script" not in page.tags and "step 2, strength 0.5" in page.texts
    for step, strength, seed in (1, 0.5, 4), (2, 1, 3):
        single = f"--run {run}/checkpoints/step-00000{step} --strength {strength} --seed {seed}"
        sample(f"{single} --output {tmp_path}/one.mp4", "--prompt", MARKUP)
        compared = tmp_path / f"grid/prompt2-seed{seed}-step{step}-strength{strength}.mp4"
        assert np.array_equal(pixels(tmp_path / "one.mp4"), pixels(compared))


def test_a_lora_that_changes_base_weights_is_compared_by_loading_again(tiny_wan, tmp_path, loads):
    bias = tiny.wan_transformer().blocks[0].ffn.net[2].bias
    save_file({"blocks.0.ffn.2.diff_b": torch.linspace(-2, 2, len(bias))}, tmp_path / "bias.safetensors")
    flags = f"--model {tiny_wan} {SIZE} --lora {tmp_path}/bias.safetensors --prompt red"
    sample(f"{flags} --compare-strengths 0 1 --output {tmp_path}/grid")
    assert len(loads) == 2
    sample(f"{flags} --output {tmp_path}/one.mp4")
    off, on = (pixels(tmp_path / f"grid/prompt1-seed0-strength{strength}.mp4") for strength in (0, 1))
    assert np.array_equal(on, pixels(tmp_path / "one.mp4")) and not np.array_equal(on, off)


def test_a_stream_encodes_all_prompts_at_once_and_an_origin_takes_a_start_image(tiny_wan, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "load_component", load := Mock(wraps=hub.load_component))
    monkeypatch.setattr(stream, "write_video", write := Mock())
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "first.png")
    flags = f"--model {tiny_wan} {SIZE} --origin self-forcing --image {tmp_path}/first.png --output {tmp_path}/page"
    generate.main(cli.parse(generate.Config, [*flags.split(), "--prompt", "a red square", "blue"]))
    assert [call.args[2] for call in load.call_args_list] == ["vae", "text_encoder"]
    red, blue = (call.args[1] for call in write.call_args_list)
    assert (red.caption, blue.caption) == ("a red square", "blue")
    assert not torch.equal(red.conditioning.text, blue.conditioning.text)
    assert red.conditioning.given_frames == blue.conditioning.given_frames == 1


def test_each_lora_gets_its_own_strength(run, wan_folders, monkeypatch):
    applied, file = [], run / "lora/comfyui.safetensors"
    monkeypatch.setattr(lora, "apply", lambda dit, path, strength, name: applied.append((dit.component, strength)))
    generate.build_all(generate.Config("", run=run, lora=(file, file), strength=(0.1, 0.2, 0.3)))
    assert applied == [("transformer", strength) for strength in (0.1, 0.2, 0.3)]
    applied.clear()
    moe = str(wan_folders("moe"))
    generate.build_all(generate.Config("", model=moe, high_noise_lora=(file,), low_noise_lora=(file,), strength=(3, 1)))
    assert applied == [("transformer", 3), ("transformer_2", 1)]


@pytest.mark.parametrize("size", [(4, 4), (90, 160)])
def test_the_shift_holds_at_every_resolution(tiny_wan, size):
    spec = generate.build_all(generate.Config("", model=str(tiny_wan), shift=8.0))[1]
    sigma = wan.sampling.make_solver(spec, 2, size).sigmas[1].item()
    assert sigma == pytest.approx(8 * 0.5 / (1 + 7 * 0.5), abs=1e-3)


@pytest.mark.parametrize(("shift", "midpoint"), [(None, 0.5967), (1.0, 0.5), (3.0, 0.75)])
def test_the_shift_replaces_one_that_grows_with_the_tokens(tmp_path, shift, midpoint):
    config = shutil.copytree(ASSETS / "toy-ltx2", tmp_path / "model") / "scheduler/scheduler_config.json"
    (tmp_path / "model/reeltune.json").unlink()
    dynamic = {"shift": 1.0, "use_dynamic_shifting": True, "base_shift": 0.3918, "base_image_seq_len": 256}
    config.write_text(json.dumps(json.loads(config.read_text()) | dynamic))
    spec = generate.build_all(generate.Config("", model=str(tmp_path / "model"), shift=shift))[1]
    assert spec.shift == (shift or 1.0)
    scheduler = hub.load_scheduler(spec, spec.shift)  # as a family of one's own does
    scheduler.set_timesteps(sigmas=[1, 0.5], mu=0.3918)
    ours = ltx2.Sampler(spec, torch.nn.Linear(1, 1))._sigmas(2, 256)
    assert [ours[1], scheduler.sigmas[1].item()] == pytest.approx([midpoint] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--strength 1 1", "--strength has 2 values.* --run"),
        ("--checkpoints 7", "no such weights.* 1, 2"),
        ("--shift 0", "--shift is 0"),
        ("--seed 1 2 --output {tmp}/site", "no comparison page"),
        ("--output {tmp}/site", "must name an .mp4"),
        ("--height 32 --width 16400", "H.264"),
    ],
)
def test_mistakes_are_named_before_anything_loads(run, tmp_path, loads, flags, message):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    with pytest.raises(UserError, match=message):
        sample(f"--run {run} --prompt red --output {tmp_path}/out.mp4 {flags.format(tmp=tmp_path)}")
    assert not loads and (tmp_path / "site/index.html").read_text() == "mine"


def test_a_base_model_that_changed_since_training_is_noticed(clips, tmp_path, capsys):
    model, output = tiny.wan_folder(tmp_path / "model"), tmp_path / "run"
    wan_lora.main(cli.parse(wan_lora.Config, f"--model {model} --data {clips} --output {output} {TRAIN}".split()))
    tiny.wan_folder(model, seed=1)
    with pytest.raises(UserError, match="--model"):
        sample(f"--run {output} --prompt red --output {tmp_path}/out.mp4")
    sample(f"--run {output} --model {model} --prompt red --output {tmp_path}/out.mp4")
    assert "warning" in capsys.readouterr().err and (tmp_path / "out.mp4").exists()


def test_a_default_hunyuan_run_is_sampled_as_hunyuan(tmp_path):
    flags = f"--steps 1 --batch-size 1 --frames 5 --sample-every 0 --eval-every 0 --output {tmp_path}/run"
    hunyuan_lora.main(cli.parse(hunyuan_lora.Config, flags.split()))
    assert generate.build_all(generate.Config("", run=tmp_path / "run"))[1].family == "hunyuan"
