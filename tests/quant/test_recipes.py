"""--base-precision through the recipes, from clips to exports and videos."""

import json

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel

from recipes import causal_forcing, dmd_distill, generate, hunyuan_lora, wan22_moe_low_high_noise, wan_lora
from reeltune.common import quant
from reeltune.common.errors import UserError
from reeltune.common.run import cli
from tests import tiny_hunyuan
from tests.launch import compare

FLAGS = "--height 32 --width 32 --frames 9 --rank 4 --lr 5e-3 --steps 2 --sample-every 0 --eval-every 0"
SLOW = pytest.mark.exhaustive
SAYS = {"fp8": "in fp8, with", "nvfp4": "FP4 matmuls are emulated"}


@pytest.fixture
def train(tiny_wan, clips, tmp_path):
    def train(name, flags, recipe=wan_lora, model=tiny_wan):
        paths = ["--model", str(model), "--data", str(clips), "--output", str(tmp_path / name)]
        recipe.main(cli.parse(recipe.Config, [*paths, *f"{FLAGS} {flags}".split()]))
        return tmp_path / name

    return train


@pytest.mark.parametrize(
    ("precision", "more"), [("fp8", ""), pytest.param("nvfp4", "", marks=SLOW), ("nvfp4", "--full")]
)
def test_it_learns_exports_and_samples_as_it_trained(train, tiny_wan, tmp_path, capsys, precision, more):
    run = train("run", f"--base-precision {precision} {more} --steps 12 --eval-every 12")
    assert SAYS[precision] in capsys.readouterr().out
    before = json.loads((run / "metrics_step0.json").read_text())
    assert compare.metrics(run)[-1]["train_clips_loss"] < 0.98 * before["train_clips_loss"]
    if more:
        stock = WanTransformer3DModel.from_pretrained(run / "model" / "transformer")
        assert len(stock.blocks[0].attn1.to_q.weight[:16, :16].unique()) > 16  # the masters, not their rounding
    else:
        WanPipeline.from_pretrained(tiny_wan).load_lora_weights(run / "lora")

    generate.main(generate.Config("a red square", tmp_path / "out.mp4", run, steps=1))
    assert SAYS[precision] in capsys.readouterr().out
    (plain,) = generate.build_all(generate.Config("", run=run, base_precision="bf16"))[2].values()
    assert not any(isinstance(layer, quant.Linear) for layer in plain.modules())


@pytest.mark.skipif(torch.cuda.is_available(), reason="attention's backward pass is not repeatable on a GPU")
def test_stochastic_rounding_resumes_exactly(train):
    flags = "--base-precision nvfp4 --full --grad-accum 2"
    whole = train("whole", f"{flags} --steps 3")
    train("parts", f"{flags} --steps 1")
    torch.manual_seed(123)
    compare.assert_identical(train("parts", f"{flags} --steps 3"), whole)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        (hunyuan_lora, "--base-precision nvfp4"),
        pytest.param(wan22_moe_low_high_noise, "--base-precision fp8 --switch-every 1 --sparsity 0.5", marks=SLOW),
        (dmd_distill, "--base-precision fp8 --generator-every 1"),
        pytest.param(dmd_distill, "--base-precision nvfp4 --full --generator-every 1", marks=SLOW),
        pytest.param(causal_forcing, "--base-precision nvfp4 --full --block-frames 1", marks=SLOW),
        (causal_forcing, "--base-precision nvfp4 --stage dmd --block-frames 1 --generator-every 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.__name__,
)
def test_every_recipe(train, wan_folders, tmp_path, monkeypatch, recipe, flags):
    model = wan_folders("moe" if recipe is wan22_moe_low_high_noise else "t2v")
    model = tiny_hunyuan.hunyuan_folder(tmp_path / "model") if recipe is hunyuan_lora else model
    formats, linears = [], quant.linears
    monkeypatch.setattr(quant, "linears", lambda *args: formats.append(args[1][0].format) or linears(*args))
    run = train("run", flags, recipe, model)
    assert flags.split()[1] in {type(format).__name__.lower() for format in formats}
    norms = [value for line in compare.metrics(run) for name, value in line.items() if name.endswith("grad_norm")]
    assert len(norms) >= 2 and all(0 <= norm < 1e3 for norm in norms) and norms[-1] > 0
    assert compare.exported(run)


def test_fp8_with_full_is_refused_before_any_work(train, tmp_path):
    with pytest.raises(UserError, match="--base-precision fp8 is for frozen weights"):
        train("run", "--base-precision fp8 --full")
    assert not (tmp_path / "run").exists()
