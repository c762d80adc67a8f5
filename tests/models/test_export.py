"""What we export gives the trained output in a fresh stock pipeline."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline

from reeltune.common import files
from reeltune.common.errors import UserError
from reeltune.common.models import families, lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.weights import export, lora_files
from reeltune.common.weights.weight_files import open_weights
from tests import tiny, tiny_hunyuan


@pytest.fixture(scope="module")
def folders(wan_folders, tmp_path_factory):
    hunyuan = tiny_hunyuan.hunyuan_folder(tmp_path_factory.mktemp("hunyuan"))
    return lambda variant: hunyuan if variant == "hunyuan" else wan_folders(variant)


def build(folder, component="transformer", **flags):
    family = families.of(str(folder))
    return family.build(family.read_spec(str(folder)), ModelConfig(**{"rank": 4, "alpha": 10} | flags), component)


def train(model):
    """Move every trained weight, and return them."""
    weights = {name: p.data for name, p in model.load_weights("cpu").named_parameters() if p.requires_grad}
    for weight in weights.values():
        weight += 0.05 * torch.randn_like(weight)
    return weights


@torch.no_grad()
def output(model):
    """Of one of our transformers or a stock one, on fixed inputs."""
    generator = torch.Generator().manual_seed(0)
    sizes = (1, tiny.CHANNELS, 2, 4, 6), (1, 512, tiny.TEXT_WIDTH), (1, tiny_hunyuan.POOLED_WIDTH)
    latents, text, pooled = (torch.randn(size, generator=generator) for size in sizes)
    sigma = torch.tensor([0.6])
    if hasattr(model, "spec"):
        return model(latents, sigma, {"text": text, "text_lengths": torch.tensor([512]), "pooled": pooled})
    extras = (torch.ones(1, 512), pooled, torch.tensor([1000.0])) if "guidance_embeds" in model.config else ()
    return model(latents, 1000 * sigma, text, *extras).sample


def same(a, b):
    return torch.allclose(output(a), output(b), atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "file"),
    [("t2v", lora_files.DIFFUSERS_FILE), ("t2v", lora_files.COMFYUI_FILE), ("hunyuan", lora_files.DIFFUSERS_FILE)],
)
def test_lora_with_alpha_unlike_rank_in_a_stock_pipeline(folders, tmp_path, variant, file):
    model = build(folders(variant))
    export.write(model, train(model), tmp_path)
    pipeline = DiffusionPipeline.from_pretrained(folders(variant))
    assert not same(model, pipeline.transformer)
    pipeline.load_lora_weights(tmp_path / "lora", weight_name=file)
    assert same(model, pipeline.transformer)


@pytest.mark.parametrize(
    "variant, file",
    [
        ("t2v", lora_files.DIFFUSERS_FILE),
        ("hunyuan", lora_files.COMFYUI_FILE),
        pytest.param("t2v", lora_files.COMFYUI_FILE, marks=pytest.mark.exhaustive),
        pytest.param("hunyuan", lora_files.DIFFUSERS_FILE, marks=pytest.mark.exhaustive),
    ],
)
def test_init_lora_carries_on_from_either_file_at_another_alpha(folders, tmp_path, variant, file):
    model = build(folders(variant))
    weights = train(model)
    export.write(model, weights, tmp_path)
    resumed = build(folders(variant), init_lora=tmp_path / "lora" / file, alpha=1).load_weights("cpu")
    assert same(model, resumed)
    trained = {name: p.shape for name, p in resumed.named_parameters() if p.requires_grad}
    assert trained == {name: weight.shape for name, weight in weights.items()}


def test_two_adapters_sum_into_one_file_beside_whole_tensors_and_metadata(tiny_wan, tmp_path):
    style = build(tiny_wan, rank=2, lora_targets=("to_q", "proj_out"))
    export.write(style, train(style), tmp_path / "style")
    model = lora.apply(build(tiny_wan), tmp_path / "style", adapter="style")
    whole = {"blocks.0.extra.weight": torch.randn(32, 32)}
    weights = train(model) | {name: p.data for name, p in model.named_parameters() if ".style." in name} | whole
    export.write(model, weights, tmp_path, adapter=("style", "default"), metadata={"timesteps": [1000, 757]})

    pipeline = DiffusionPipeline.from_pretrained(tiny_wan)
    pipeline.load_lora_weights(tmp_path / "lora", weight_name=lora_files.DIFFUSERS_FILE)
    assert same(model, pipeline.transformer)
    torch.testing.assert_close(lora_files.read(tmp_path, model, model.naming).tensors, whole)
    assert lora_files.read_metadata(tmp_path)["timesteps"] == [1000, 757]


@pytest.mark.parametrize("variant", ["t2v", pytest.param("hunyuan", marks=pytest.mark.exhaustive)])
def test_an_unknown_tensor_in_a_lora_is_named_and_not_blamed_on_sparsity(folders, tmp_path, variant):
    model = build(folders(variant))
    export.write(model, train(model) | {"head.weight": torch.ones(2, 2)}, tmp_path)
    with pytest.raises(UserError, match=r"holds the tensor head\.weight.*run\.train") as raised:
        lora.apply(build(folders(variant)), tmp_path)
    assert "--sparsity" not in str(raised.value)


def test_stock_diffusers_loads_the_dense_part_of_a_sparse_lora(tiny_wan, tmp_path):
    model = wan.WanTransformer.meta_model(wan.read_spec(str(tiny_wan)))
    model.use_sparsity(0.5)
    export.write(model, train(lora.make_trainable(model, ModelConfig(rank=4, alpha=10))), tmp_path)
    for file in (lora_files.DIFFUSERS_FILE, lora_files.COMFYUI_FILE):
        assert "blocks.1.to_gate_compress" in lora_files.read(tmp_path / "lora" / file, model, model.naming).layers
    pipeline = DiffusionPipeline.from_pretrained(tiny_wan)
    pipeline.load_lora_weights(tmp_path / "lora", weight_name=lora_files.DIFFUSERS_FILE)
    model.sparsity = None
    assert same(model, pipeline.transformer)


def test_each_experts_lora_has_its_own_folder(folders, tmp_path):
    models = {"high_noise": build(folders("moe")), "low_noise": build(folders("moe"), "transformer_2")}
    for model in models.values():
        export.write(model, train(model), tmp_path)
    pipeline = DiffusionPipeline.from_pretrained(folders("moe"))
    for name, model in models.items():
        options = {"weight_name": lora_files.DIFFUSERS_FILE, "load_into_transformer_2": name == "low_noise"}
        pipeline.load_lora_weights(tmp_path / "lora" / name, name, **options)
        assert same(model, getattr(pipeline, model.component))
    with pytest.raises(UserError, match=r"high_noise.*low_noise"):
        lora_files.find(tmp_path)


@pytest.mark.parametrize(
    "variant",
    [pytest.param("t2v", marks=pytest.mark.exhaustive), pytest.param("hunyuan", marks=pytest.mark.exhaustive), "moe"],
)
def test_a_full_export_is_a_pipeline_that_outlives_its_base(folders, tmp_path, monkeypatch, variant):
    monkeypatch.setattr(files, "_LINK_BYTES", 2**12)
    monkeypatch.setattr(export, "_SHARD_ELEMENTS", 2**14)
    base = shutil.copytree(folders(variant), tmp_path / "base")
    models = [build(base, component, full=True) for component in build(base).spec.transformers]
    for model in models * 2:  # a later save replaces an earlier one
        export.write(model, train(model), tmp_path, metadata={"sparsity": 0.5})
    folder, encoder = tmp_path / "model", "text_encoder/model.safetensors"
    assert (folder / encoder).samefile(base / encoder)
    assert not (folder / "vae/config.json").samefile(base / "vae/config.json")
    shutil.rmtree(base)

    pipeline = DiffusionPipeline.from_pretrained(folder)
    for model in models:
        assert same(model, getattr(pipeline, model.component))
        assert same(model, build(folder, model.component, full=True).load_weights("cpu"))
        assert open_weights(folder / model.component, model.naming).metadata == {"sparsity": 0.5}
        index = json.loads((folder / model.component / "diffusion_pytorch_model.safetensors.index.json").read_text())
        assert len(set(index["weight_map"].values())) > 1


def test_a_failed_export_leaves_the_last_one(tiny_wan, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    model = build(tiny_wan)
    export.write(model, train(model), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(export, "write_comfyui", full_disk)
    with pytest.raises(OSError, match="No space"):
        export.write(model, train(model), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
