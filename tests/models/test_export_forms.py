"""Exports in bf16, with their origin in the header, as one ComfyUI file, and written in parts."""

import json
import os

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from recipes import convert_lora
from reeltune.common.models import hunyuan, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.weights import export, lora_files
from tests import tiny_hunyuan
from tests.models.foreign_files import as_comfyui_holds_hunyuan, original_checkpoint
from tests.oracles import error, stir


def in_bf16(state):
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def test_a_bf16_lora_with_its_origin(tiny_wan, tmp_path):
    spec = wan.read_spec(str(tiny_wan))
    model = stir(wan.build(spec, ModelConfig(rank=4, alpha=10)).load_weights("cpu"))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    origin = {"trigger": ["ohwx", "sks"], "base_model": spec.name, "step": 250}
    export.write(model, trained, tmp_path / "fp32")
    export.write(model, trained, tmp_path / "bf16", metadata=origin, dtype=torch.bfloat16)
    for name in (lora_files.DIFFUSERS_FILE, lora_files.COMFYUI_FILE):
        exact, rounded = (tmp_path / folder / "lora" / name for folder in ("fp32", "bf16"))
        torch.testing.assert_close(load_file(rounded), in_bf16(load_file(exact)), rtol=0, atol=0)
        assert lora_files.read_metadata(rounded) == origin
        shown = {"modelspec.trigger_phrase": "ohwx, sks", "ss_sd_model_name": "t2v", "ss_steps": "250"}
        assert shown.items() <= safe_open(rounded, "pt").metadata().items()
    pipeline = WanPipeline.from_pretrained(tiny_wan)
    pipeline.load_lora_weights(tmp_path / "bf16/lora", weight_name=lora_files.DIFFUSERS_FILE)
    stock, ours = pipeline.transformer.blocks[0].attn1.to_q, model.blocks[0].attn1.to_q
    assert error(stock.get_delta_weight("default_0"), ours.get_delta_weight("default")) < 1e-2


def test_exports_have_the_users_file_mode(tiny_wan, tmp_path):
    model, before = wan.build(wan.read_spec(str(tiny_wan)), ModelConfig(full=True)), os.umask(0o027)
    try:
        export.write(model, model.files(), tmp_path, single_file=True)
    finally:
        os.umask(before)
    written = [*tmp_path.glob("model/transformer/*"), tmp_path / "model/comfyui.safetensors"]
    assert {path.stat().st_mode & 0o777 for path in written} == {0o640}


def test_a_whole_wan_as_one_file(wan_folders, tmp_path):
    folder = wan_folders("i2v")
    model = wan.build(wan.read_spec(str(folder)), ModelConfig(full=True))
    export.write(model, model.files(), tmp_path, single_file=True)
    file = tmp_path / "model/comfyui.safetensors"
    # ComfyUI knows the family by the first of these, and takes the sizes and the task from the others.
    keys = ("head.modulation", "head.head.weight", "blocks.0.ffn.0.weight", "img_emb.proj.0.bias")
    assert {f"model.diffusion_model.{key}" for key in keys} <= load_file(file).keys()
    stock = WanTransformer3DModel.from_single_file(str(file), config=str(folder / "transformer"))
    rounded = {name: tensor.float() for name, tensor in in_bf16(model.files()).items()}
    torch.testing.assert_close(dict(stock.state_dict()), rounded, rtol=0, atol=0)
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.bfloat16}


def test_a_merged_hunyuan_as_one_file(tmp_path):
    folder = tiny_hunyuan.hunyuan_folder(tmp_path / "base")
    save_file({"diffusion_model.final_layer.linear.diff_b": torch.ones(16)}, tmp_path / "in")
    convert_lora.main(convert_lora.Config(tmp_path / "in", file := tmp_path / "m.safetensors", "merged", str(folder)))
    state = load_file(folder / "transformer/diffusion_pytorch_model.safetensors")
    state["proj_out.bias"] += 1
    expected = original_checkpoint(in_bf16(state), hunyuan.HunyuanTransformer.naming)
    found = {name.removeprefix("model.diffusion_model."): tensor for name, tensor in load_file(file).items()}
    assert "txt_in.individual_token_refiner.blocks.0.norm1.weight" in found  # by which ComfyUI knows the family
    found, expected = ({as_comfyui_holds_hunyuan(n): t for n, t in tensors.items()} for tensors in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parts_add_up_to_the_whole_model(tiny_wan, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(export, "_SHARD_ELEMENTS", 8000)
    model, folder = wan.build(wan.read_spec(str(tiny_wan)), ModelConfig(full=True)), tmp_path / "model/transformer"
    counts = []
    for index in range(3):
        export.write(model, model.files(), tmp_path, dtype=dtype, part=(index, 3))
        counts.append(len(list(folder.glob("*.safetensors"))))
    expected = {name: tensor.to(dtype) for name, tensor in model.files().items()}
    assert 0 < counts[0] < counts[1] < counts[2]
    stock = WanTransformer3DModel.from_pretrained(folder).state_dict()
    torch.testing.assert_close(dict(stock), expected, rtol=0, atol=0, check_dtype=False)
    index = json.loads((folder / "diffusion_pytorch_model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
