"""--verify passes on sound models, and catches and names each kind of planted fault before anything trains."""

import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks import full_size
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models import lora, stock, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.hunyuan import HunyuanTransformer, read_spec
from reeltune.common.models.hunyuan import block as hunyuan_block
from reeltune.common.models.hunyuan import encoder as hunyuan_encoder
from reeltune.common.models.wan import block, encoder
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.models.wan.stock import WanStock
from reeltune.common.run import Run
from reeltune.common.run.verify import _check_export
from reeltune.common.weights import export
from reeltune.common.weights.weight_files import split_name
from tests import tiny, tiny_control, tiny_hunyuan
from tests.launch.compare import metrics
from tests.models import foreign_files

RECIPES = Path(__file__).parents[2] / "recipes"
PARTS = ["text", "latents", "worst block", "output", "LoRA gradient", "export"]
slow = pytest.mark.exhaustive
PRECISIONS = ["fp32", pytest.param("bf16", marks=slow), pytest.param("auto", marks=pytest.mark.gpu)]


class Verified(Exception):
    pass


@pytest.fixture
def verify(train, monkeypatch, capsys):
    """Runs a recipe with --verify until it would load the model. Returns the errors that it printed."""

    def stop(*args, **kwargs):
        raise Verified

    def run(more="", recipe="wan_lora", unnamed=0):
        monkeypatch.setattr(Run, "train", stop)
        with pytest.raises(Verified):
            train(f"--verify {more}", runpy.run_path(str(RECIPES / f"{recipe}.py")))
        out, warnings = capsys.readouterr()
        (line,) = re.findall("Verified on .*", out)
        print(line, warnings)
        assert re.findall(r"cannot read the names of (\d+)", line) == [str(unnamed)] * bool(unnamed)
        return {name: float(re.search(rf"{name} (\S+e.\d+)", line)[1]) for name in PARTS}

    return run


def as_single_file(pipeline, folder):
    """A pipeline's transformer under its authors' names."""
    (file,) = (pipeline / "transformer").glob("*.safetensors")
    named = ((*split_name(name), value) for name, value in load_file(file).items())
    path = folder / "wan.safetensors"
    save_file({KEY_MAP.from_diffusers(layer).spellings[0] + leaf: value for layer, leaf, value in named}, path)
    return path


@pytest.fixture(scope="module")
def single_file(tiny_wan, tmp_path_factory):
    return f"--model {as_single_file(tiny_wan, tmp_path_factory.mktemp('single'))} --base-model {tiny_wan}"


@pytest.fixture(scope="module")
def hunyuan(tmp_path_factory):
    return f"--model {tiny_hunyuan.hunyuan_folder(tmp_path_factory.mktemp('hunyuan'))}"


def test_a_verified_run_trains_as_any_other_and_a_resume_is_not_verified_again(train, tmp_path, capsys):
    verified, plain = train("--verify"), train(f"--output {tmp_path / 'plain'}")
    assert [line["loss"] for line in metrics(verified)] == [line["loss"] for line in metrics(plain)]
    train("--verify --steps 3")
    assert capsys.readouterr().out.count("Verified on") == 1


@pytest.mark.parametrize(
    ("variant", "more"),
    [
        ("i2v", ""),
        pytest.param("moe-i2v", "--last-frame", marks=slow),
        pytest.param("ti2v", "--start-image", marks=slow),
        pytest.param("t2v", "--full", marks=slow),
    ],
)
def test_wan_agrees(verify, wan_folders, variant, more):
    assert (
        max(
            verify(
                f"--model {wan_folders(variant)} {more}", "wan22_moe_low_high_noise" if "moe" in variant else "wan_lora"
            ).values()
        )
        < 1e-4
    )


def test_hunyuan_agrees(verify, hunyuan):
    assert max(verify(hunyuan, "hunyuan_lora").values()) < 1e-4


@slow
def test_both_experts_of_fun_control_agree_under_sparse_training(verify, tmp_path):
    model, table = tiny_control.control_folder(tmp_path / "model"), tiny_control.control_clips(tmp_path / "clips")
    flags = f"--model {model} --base-model {model / 'base'} --data {table} --sparsity 0.5"
    assert max(verify(flags, "wan22_moe_low_high_noise").values()) < 1e-4


@pytest.mark.parametrize("precision", PRECISIONS[1:])
@pytest.mark.parametrize("base", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("recipe", ["wan_lora", "hunyuan_lora"])
def test_rounding_is_no_mismatch(verify, hunyuan, precision, base, recipe):
    flags = f"--precision {precision} --base-precision {base} {hunyuan * (recipe == 'hunyuan_lora')}"
    assert verify(flags, recipe)["worst block"] > 1e-3


def with_outliers(folder, sharpness, massive):
    """A tiny Wan with what trained models have: nearly one-hot attention, and a few channels of huge activations."""
    (file,) = (tiny.wan_folder(folder, num_layers=3, attention_head_dim=64, ffn_dim=256) / "transformer").glob(
        "*.safe*"
    )
    weights = {name: value.clone() for name, value in load_file(file).items()}
    for name, value in weights.items():
        value *= sharpness if ".norm_q." in name or ".norm_k." in name else 4 if "to_out.0.weight" in name else 1
        value[:2] += massive * name.endswith("ffn.net.2.bias")
    save_file(weights, file)
    return f"--model {folder} --height 96 --width 96"


@slow
@pytest.mark.parametrize("base", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize(("sharpness", "massive"), [(3, 0), (12, 0), (6, 300)])
def test_outliers_are_no_mismatch(verify, tmp_path, capsys, sharpness, massive, base):
    errors = verify(f"{with_outliers(tmp_path / 'model', sharpness, massive)} --precision bf16 --base-precision {base}")
    assert ("could hide a fault" in capsys.readouterr().out) == (errors["LoRA gradient"] > 0.5)


@slow
def test_a_fault_in_a_kernel_is_found_among_outliers(verify, tmp_path, monkeypatch):
    real = block.gate_residual
    monkeypatch.setattr(block, "gate_residual", lambda x, branch, gate: real(x, branch, gate.roll(1, -1)))
    with pytest.raises(UserError, match=r"disagrees about .* blocks\.0 "):
        verify(f"{with_outliers(tmp_path / 'model', 3, 300)} --precision bf16")


def test_stock_reads_the_same_entry_of_a_pickle(tiny_wan, tmp_path):
    state = load_file(next((tiny_wan / "transformer").glob("*.safetensors")))
    torch.save({"generator": state, "generator_ema": {n: x + 1 for n, x in state.items()}}, tmp_path / "model.pt")
    spec = replace(wan.read_spec(str(tmp_path / "model.pt"), str(tiny_wan)), entry="generator")
    readers = WanStock(wan.WanTransformer.meta_model(spec)).weights({n: x.shape for n, x in state.items()})
    torch.testing.assert_close({name: read() for name, read in readers.items()}, state)


def test_running_out_of_memory_names_the_flag(verify, monkeypatch):
    monkeypatch.setattr(WanStock, "text", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(UserError, match="pass --no-verify"):
        verify()


def test_a_small_gpu_gets_fewer_tokens(tiny_wan, monkeypatch):
    model, tokens = wan.WanTransformer.meta_model(wan.read_spec(str(tiny_wan))), []
    monkeypatch.setattr(devices, "in_use", lambda: torch.device("cuda"))
    for gib in (15, 7.5):
        monkeypatch.setattr(devices, "limit", Mock(return_value=int(gib * devices.GIB)))
        latents = WanStock(model).inputs({"latents": torch.zeros(1, tiny.CHANNELS, 21, 60, 104)})[0]
        tokens.append(model.count_tokens(latents.shape))
    assert tokens == [4680, 2340]


@slow
@pytest.mark.parametrize("variant", ["i2v", "flf-i2v", "ti2v"])
def test_diffusers_converter_agrees_on_single_files_of_other_tasks(verify, wan_folders, tmp_path, variant):
    folder = wan_folders(variant)
    flags = f"--model {as_single_file(folder, tmp_path)} --base-model {folder}"
    assert max(verify(flags, unnamed=int(variant == "flf-i2v")).values()) < 1e-4  # the images' position embedding


@slow
def test_master_weights_are_verified_in_nvfp4(verify):
    assert verify("--full --base-precision nvfp4")["worst block"] > 1e-3


@slow
def test_a_family_around_a_stock_transformer_has_its_blocks_and_export_compared(train, tmp_path, capsys):
    recipe = runpy.run_path(str(RECIPES / "examples" / "ltx_video.py"))
    train(f"--verify --steps 0 --model {tiny.ltx_folder(tmp_path / 'ltx')}", recipe)
    assert re.search(r"text not compared, latents not compared, worst block .* export \d", capsys.readouterr().out)


@slow
@pytest.mark.parametrize("spelling", [str, foreign_files.as_comfyui_holds_hunyuan], ids=["Tencent", "ComfyUI"])
def test_weights_that_diffusers_cannot_name_are_counted(train, hunyuan, tmp_path, capsys, spelling):
    folder, path = Path(hunyuan.split()[1]), tmp_path / "hunyuan.safetensors"
    state = load_file(next((folder / "transformer").glob("*.safetensors")))
    original = foreign_files.original_checkpoint(state, HunyuanTransformer.naming)
    save_file({spelling(name): value.contiguous() for name, value in original.items()}, path)
    train(f"--verify --steps 0 --model {path} --base-model {folder}", runpy.run_path(str(RECIPES / "hunyuan_lora.py")))
    (count,) = re.findall(r"Verified on .* cannot read the names of (\d+) weights", capsys.readouterr().out)
    assert int(count) == 16 if spelling is str else 16 < int(count) < len(state)  # the single-stream blocks' linear1


def test_a_large_clip_is_cropped(verify, single_file, monkeypatch, capsys):
    monkeypatch.setattr(stock, "MAX_TOKENS", 7)
    assert max(verify(single_file).values()) < 1e-4
    assert "Verified on 6 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_fault_in_a_kernel_is_found_in_its_block(verify, monkeypatch, precision):
    calls, real = [], block.gate_residual

    def ignores_the_gate_after_the_first_block(x, branch, gate):
        calls.append(1)
        return real(x, branch, gate if len(calls) == 1 else torch.ones_like(gate))

    monkeypatch.setattr(block, "gate_residual", ignores_the_gate_after_the_first_block)
    with pytest.raises(UserError, match=r"output of blocks\.1 of transformer.*Try --attention sdpa.*--no-verify"):
        verify(f"--precision {precision}")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_fault_in_a_backward_kernel_is_found(verify, hunyuan, monkeypatch, precision):
    real = hunyuan_block.qk_norm_rope

    def halves_the_gradient(*args):
        y = real(*args)
        return y / 2 + y.detach() / 2

    monkeypatch.setattr(hunyuan_block, "qk_norm_rope", halves_the_gradient)
    with pytest.raises(UserError, match=r"LoRA gradient in transformer_blocks\.0"):
        verify(f"{hunyuan} --precision {precision}", "hunyuan_lora")


def test_a_fault_in_the_key_map_is_found(verify, single_file, monkeypatch):
    entries, (q, k) = KEY_MAP._by_original, (f"blocks.#.self_attn.norm_{name}" for name in "qk")
    monkeypatch.setattr(KEY_MAP, "_by_original", entries | {q: entries[k], k: entries[q]})
    with pytest.raises(UserError, match=r"blocks\.0\.attn1\.norm_q\.weight in .* our key map"):
        verify(single_file)


def test_a_fault_in_the_key_map_of_the_export_is_found(verify, monkeypatch):
    entries, (q, k) = KEY_MAP._by_diffusers, (f"blocks.#.attn1.to_{name}" for name in "qk")
    swapped = {ours: replace(entries[ours], spellings=entries[other].spellings) for ours, other in ((q, k), (k, q))}
    monkeypatch.setattr(KEY_MAP, "_by_diffusers", entries | swapped)
    with pytest.raises(UserError, match=r"blocks\.0\.attn1\.to_q in the exported comfyui\.safetensors"):
        verify()


def test_hunyuans_comfyui_export_is_checked_at_the_released_width(tmp_path, monkeypatch):
    spec = read_spec(str(full_size.write_hunyuan_configs(tmp_path)))
    spec = replace(spec, config={**spec.config, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1})
    model = full_size.meta_model(HunyuanTransformer, spec, torch.device("meta"))
    for name, parameter in lora.make_trainable(model, ModelConfig(rank=8, alpha=12)).named_parameters():
        if "lora_B" in name:
            model.set_initial_value(name, torch.randn(parameter.shape).clone)
    assert _check_export(model, model.stock_class(model)) < 1e-5

    fused = export._fused
    monkeypatch.setattr(export, "_fused", lambda entry, *more: fused(replace(entry, parts=entry.parts[::-1]), *more))
    with pytest.raises(UserError, match=r"to_q in the exported comfyui\.safetensors"):
        _check_export(model, model.stock_class(model))


@slow
def test_an_export_that_forgets_alpha_is_found(verify, monkeypatch):
    real = export.write_diffusers
    monkeypatch.setattr(export, "write_diffusers", lambda path, lora, *more: real(path, lora.scaled(2 / 3), *more))
    with pytest.raises(UserError, match=r"in the exported pytorch_lora_weights\.safetensors: the error is 0\.33"):
        verify()


@pytest.mark.parametrize("recipe", ["wan_lora", pytest.param("hunyuan_lora", marks=slow)])
def test_a_fault_in_the_latent_scaling_is_found(verify, hunyuan, monkeypatch, tmp_path, recipe):
    real = encoder.statistics
    monkeypatch.setattr(encoder, "statistics", lambda spec: (real(spec)[0], 1 / real(spec)[1]))
    monkeypatch.setattr(hunyuan_encoder, "scaling_factor", lambda spec: 0.7)
    with pytest.raises(UserError, match=r"the latents of .*clip\d\.mp4.*empty --cache"):
        verify(f"--cache {tmp_path / 'cache'} {hunyuan * (recipe == 'hunyuan_lora')}", recipe)


@slow
def test_a_fault_in_the_text_is_found(verify, monkeypatch, tmp_path):
    monkeypatch.setattr(encoder, "TEXT_TOKENS", 3)
    with pytest.raises(UserError, match=r"the text of 'a .* square moving"):
        verify(f"--cache {tmp_path / 'cache'}")


@slow
def test_damaged_weights_are_not_blamed_on_a_kernel(verify, tiny_wan, tmp_path):
    (file,) = (shutil.copytree(tiny_wan, tmp_path / "model") / "transformer").glob("*.safetensors")
    weights = {name: value.clone() for name, value in load_file(file).items()}
    weights["blocks.1.ffn.net.2.bias"][0] = torch.nan
    save_file(weights, file)
    with pytest.raises(UserError, match=r"blocks\.1 of .* in stock diffusers too.*download it again"):
        verify(f"--model {tmp_path / 'model'}")


def test_a_recipe_that_cannot_verify_says_so(train, monkeypatch, capsys):
    monkeypatch.setattr(Run, "verify", lambda *args: None)
    train("--verify --steps 0")
    assert "--verify checks nothing" in capsys.readouterr().err


@slow
@pytest.mark.parametrize(("variant", "more"), [("i2v", ""), ("flf-i2v", ""), ("ti2v", "--start-image")])
def test_stills_agree_on_image_to_video_models(verify, wan_folders, tmp_path, variant, more):
    (stills := tmp_path / "stills").mkdir()
    Image.linear_gradient("L").resize((32, 32)).save(stills / "a.png")
    (stills / "a.txt").write_text("a red ball")
    assert max(verify(f"--model {wan_folders(variant)} --data {stills} --buckets {more}").values()) < 1e-4
