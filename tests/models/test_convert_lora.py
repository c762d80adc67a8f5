"""recipes/convert_lora.py, judged by stock diffusers."""

import pytest
import torch
from diffusers import DiffusionPipeline, WanPipeline
from safetensors.torch import load_file, save_file

from recipes.convert_lora import Config, main
from reeltune.common.errors import UserError
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.weights.weight_files import open_weights
from tests import tiny_hunyuan
from tests.models.foreign_files import HUNYUAN_LAYERS, WAN_LAYERS, original_lora

T2V_LAYERS = {name: parts for name, parts in WAN_LAYERS.items() if "_img" not in name}


def weights_of(folder, component="transformer"):
    return load_file(folder / component / "diffusion_pytorch_model.safetensors")


def kohya_file(path, folder, layers=T2V_LAYERS):
    return original_lora(path, "kohya", layers, {name: tensor.shape for name, tensor in weights_of(folder).items()})


def assert_changed_by(changes, transformer, base, strength=1.0):
    expected = base | {f"{layer}.weight": base[f"{layer}.weight"] + strength * d for layer, d in changes.items()}
    torch.testing.assert_close(dict(transformer.state_dict()), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("family", ["wan", pytest.param("hunyuan", marks=pytest.mark.exhaustive)])
def test_kohya_to_comfyui_to_diffusers_and_merged(tiny_wan, tmp_path, family):
    folder = tiny_wan if family == "wan" else tiny_hunyuan.hunyuan_folder(tmp_path / "base")
    kohya, comfyui, diffusers = (tmp_path / f"{name}.safetensors" for name in ("kohya", "comfyui", "diffusers"))
    changes = kohya_file(kohya, folder, T2V_LAYERS if family == "wan" else HUNYUAN_LAYERS)
    main(Config(kohya, comfyui, "comfyui", str(folder), strength=0.5))
    main(Config(comfyui, diffusers, "diffusers", str(folder)))
    main(Config(kohya, tmp_path / "merged", "merged", str(folder), strength=-2))

    pipeline = DiffusionPipeline.from_pretrained(folder)
    pipeline.load_lora_weights(tmp_path, weight_name=diffusers.name)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert_changed_by(changes, pipeline.transformer, weights_of(folder), 0.5)
    merged = DiffusionPipeline.from_pretrained(tmp_path / "merged")
    assert_changed_by(changes, merged.transformer, weights_of(folder), -2)


def test_a_merge_changes_only_its_expert(wan_folders, tmp_path):
    folder = wan_folders("moe")
    changes = {}
    for expert in ("high", "low"):
        (place := tmp_path / "run" / "lora" / f"{expert}_noise").mkdir(parents=True)
        changes[expert] = kohya_file(place / "pytorch_lora_weights.safetensors", folder)
    with pytest.raises(UserError, match="--expert"):
        main(Config(tmp_path / "run", tmp_path / "merged", "merged", str(folder)))
    main(Config(tmp_path / "run", tmp_path / "merged", "merged", str(folder), expert="low"))
    merged = WanPipeline.from_pretrained(tmp_path / "merged")
    assert_changed_by({}, merged.transformer, weights_of(folder))
    assert_changed_by(changes["low"], merged.transformer_2, weights_of(folder, "transformer_2"))
    assert merged.config.boundary_ratio == 0.875


def test_a_sparse_gate_merges_into_a_model_that_has_none(tiny_wan, tmp_path):
    down, up, gate = torch.randn(2, 32), torch.randn(32, 2), "blocks.1.to_gate_compress"
    save_file({f"transformer.{gate}.lora_A.weight": down, f"transformer.{gate}.lora_B.weight": up}, tmp_path / "in")
    main(Config(tmp_path / "in", tmp_path / "merged", "merged", str(tiny_wan)))
    torch.testing.assert_close(open_weights(tmp_path / "merged" / "transformer", KEY_MAP)[f"{gate}.weight"], up @ down)


def test_deltas_merge_but_have_no_diffusers_form(tiny_wan, tmp_path):
    save_file({"diffusion_model.blocks.0.self_attn.q.diff_b": torch.ones(32)}, tmp_path / "in")
    with pytest.raises(UserError, match="--to merged"):
        main(Config(tmp_path / "in", tmp_path / "out.safetensors", "diffusers", str(tiny_wan)))
    main(Config(tmp_path / "in", tmp_path / "merged", "merged", str(tiny_wan)))
    name = "blocks.0.attn1.to_q.bias"
    assert torch.equal(weights_of(tmp_path / "merged")[name], weights_of(tiny_wan)[name] + 1)


@pytest.mark.parametrize(
    ("source", "output", "flags", "message"),
    [
        ("in.safetensors", "in.safetensors", {}, "exists"),
        ("in.safetensors", "out.pt", {}, "must end in"),
        ("in.safetensors", "in.safetensors/out.safetensors", {}, "Cannot write"),
        ("in.safetensors", "out.safetensors", {"strength": float("nan")}, "--strength"),
        ("in.safetensors", "out.safetensors", {"expert": "low"}, "one transformer"),
        ("gone.safetensors", "out.safetensors", {}, "does not exist"),
    ],
)
def test_mistakes_write_nothing(tiny_wan, tmp_path, source, output, flags, message):
    kohya_file(tmp_path / "in.safetensors", tiny_wan)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=message):
        main(Config(tmp_path / source, tmp_path / output, model=str(tiny_wan), **flags))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
