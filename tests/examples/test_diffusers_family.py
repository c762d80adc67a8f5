"""The family in recipes/examples/ltx_video.py, against stock diffusers and peft."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers import LTXPipeline, LTXVideoTransformer3DModel, WanTransformer3DModel
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from recipes.examples.ltx_video import LTXVideo
from reeltune.common import data
from reeltune.common.errors import UserError
from reeltune.common.memory import offload
from reeltune.common.models import families, hunyuan, lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.weights import export, hub
from tests import tiny
from tests.oracles import error, gradients, stir, stock_wan, stock_wan_velocity

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLANS = [("keep", None, 0), ("recompute", 0, 0), ("offload", 0, 0), ("stream", 0, 4), ("lean", 0, 2)]
FAMILY = LTXVideo()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.ltx_folder(tmp_path_factory.mktemp("ltx"), num_layers=4)


@pytest.fixture(scope="module")
def spec(folder):
    return FAMILY.read_spec(str(folder))


def inputs(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(2, tiny.CHANNELS, 3, 4, 5, generator=generator).to(device)
    embeds = torch.randn(2, 6, tiny.TEXT_WIDTH, generator=generator).to(device)
    mask = (torch.arange(6) < torch.tensor([[2], [5]])).to(device)
    return latents, torch.tensor([0.3, 0.9], device=device), {"prompt_embeds": embeds, "prompt_mask": mask}


def stock_velocity(stock, latents, sigma, conditioning):
    tokens = stock(
        LTXPipeline._pack_latents(latents),
        conditioning["prompt_embeds"],
        1000 * sigma,
        conditioning["prompt_mask"],
        *latents.shape[2:],
        rope_interpolation_scale=(4 / 25, 8, 8),
    ).sample
    return LTXPipeline._unpack_latents(tokens, *latents.shape[2:])


def stock_like(folder, ours, full):
    stock = LTXVideoTransformer3DModel.from_pretrained(folder, subfolder="transformer")
    if not full:
        stock.add_adapter(LoraConfig(r=4, lora_alpha=6, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        stock.load_state_dict({name: p for name, p in ours.named_parameters() if p.requires_grad}, strict=False)
    return stock


def trained(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["lora", "full"])
@pytest.mark.parametrize("mode, budget, streamed", PLANS, ids=[plan[0] for plan in PLANS])
def test_outputs_features_and_gradients_equal_stock_under_each_plan(folder, spec, device, full, mode, budget, streamed):
    ours = FAMILY.build(spec, ModelConfig(full=full, rank=4, alpha=6))
    offloader = offload.BlockOffloader(torch.device(device))
    offloader.load(ours)
    stock = stock_like(folder, stir(ours), full).to(device)
    offloader.stream(ours, streamed)
    ours.set_activation_budget(budget, mode)
    calls, hidden, arguments = [], [], inputs(device)
    ours.transformer_blocks[0].norm1.register_forward_pre_hook(lambda _, args: calls.append(args[0]))
    stock.transformer_blocks[1].register_forward_hook(lambda *args: hidden.append(args[2]))

    (velocity, (feature,)), expected = ours(*arguments, features=(1,)), stock_velocity(stock, *arguments)
    assert error(velocity, expected) < 1e-5 and error(feature, hidden[0]) < 1e-5
    assert (calls[0].untyped_storage().nbytes() == 0) == (mode in ("offload", "stream", "lean"))
    (velocity.square().mean() + feature.sin().mean()).backward()
    (expected.square().mean() + hidden[0].sin().mean()).backward()
    assert error(gradients(ours), gradients(stock)) < 1e-5
    assert len(calls) == (1 if mode == "keep" else 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_bf16_is_as_close_to_fp32_as_stock_bf16(folder, spec, device, full):
    ours = FAMILY.build(spec, ModelConfig(full=full, rank=4, alpha=6))
    stir(ours.configure(torch.device(device), torch.bfloat16).load_weights(device))
    exact, plain = stock_like(folder, ours, full).to(device), stock_like(folder, ours, full).to(device, torch.bfloat16)
    latents, sigma, conditioning = arguments = inputs(device)
    rounded = latents.bfloat16(), sigma, conditioning | {"prompt_embeds": conditioning["prompt_embeds"].bfloat16()}
    outputs = ours(*arguments), stock_velocity(plain, *rounded).float(), stock_velocity(exact, *arguments)
    for output in outputs:
        output.square().mean().backward()
    assert 1e-4 < error(outputs[0], outputs[2]) < 2 * error(outputs[1], outputs[2])
    assert error(gradients(ours), gradients(exact)) < 2 * error(gradients(plain), gradients(exact))


@pytest.mark.parametrize("timestep_conditioning", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_latents_and_samples_equal_the_stock_pipelines(tmp_path, timestep_conditioning):
    """This covers the text, its mask, packing, the RoPE scale, the timesteps, guidance and the latents' statistics."""
    spec = FAMILY.read_spec(str(tiny.ltx_folder(tmp_path, timestep_conditioning)))
    pipeline, size = LTXPipeline.from_pretrained(tmp_path), {"height": 32, "width": 64}
    vae = pipeline.vae

    frames = torch.randint(256, (9, 32, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    raw = vae.encode(frames.permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mean
    expected = pipeline._normalize_latents(raw, vae.latents_mean, vae.latents_std, vae.config.scaling_factor)
    with FAMILY.Encoder(spec).video(CPU) as encode:
        assert error(encode({"video": frames})["latents"], expected[0]) < 1e-5

    (prompt,) = data.encode_prompts(FAMILY.Encoder(spec), CPU, ["a red ball"], frames=9, negative_prompt="blue", **size)
    sampler = FAMILY.Sampler(spec, FAMILY.build(spec, ModelConfig(rank=4)).load_weights(CPU))
    latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, torch.Generator().manual_seed(1), 3)

    def stock(kind):
        options = {"num_frames": 9, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(1), **size}
        return pipeline("a red ball", "blue", output_type=kind, **options).frames

    assert error(pipeline._pack_latents(latents), stock("latent")) < 1e-5
    assert (sampler.decode(latents) - 255 * stock("pt")[0].permute(0, 2, 3, 1)).abs().max() < 0.51


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_stock_diffusers_loads_the_export(folder, spec, tmp_path, full):
    ours = stir(FAMILY.build(spec, ModelConfig(full=full, rank=4, alpha=6)).load_weights(CPU))
    if full:
        ours.proj_out.bias.data += 1
    export.write(ours, trained(ours), tmp_path)
    pipeline = LTXPipeline.from_pretrained(tmp_path / "model" if full else folder)
    base = stock_velocity(stock_like(folder, ours, full=True), *inputs())
    if not full:
        pipeline.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    assert error(stock_velocity(pipeline.transformer, *inputs()), ours(*inputs())) < 1e-5 < error(ours(*inputs()), base)


def test_several_loras_add_up(spec, tmp_path):
    source = stir(FAMILY.build(spec, ModelConfig(rank=4)).load_weights(CPU))
    export.write(source, trained(source), tmp_path)
    model = FAMILY.build(spec, ModelConfig(full=True)).requires_grad_(False)
    for name, strength in (("first", 0.25), ("second", 0.75)):
        lora.apply(model, tmp_path, strength, name)
    assert error(model.load_weights(CPU)(*inputs()), source(*inputs())) < 1e-5


def test_a_model_with_buffers_and_positional_block_arguments(tiny_wan):
    class StockWan(LTXVideo):
        transformer_class, blocks, lora_targets = WanTransformer3DModel, ("blocks",), wan.WanTransformer.lora_targets

        def velocity(self, transformer, spec, latents, sigma, conditioning):
            return transformer(latents, 1000 * sigma, conditioning["text"]).sample

    ours = stir(StockWan().build(wan.read_spec(str(tiny_wan)), ModelConfig(rank=4, alpha=6)).load_weights(CPU))
    stock = stock_wan(tiny_wan, ours, 4, 6)
    arguments = torch.randn(1, tiny.CHANNELS, 2, 4, 4), torch.tensor([0.4]), {"text": torch.randn(1, 512, 16)}
    found, expected = ours(*arguments), stock_wan_velocity(stock, *arguments)
    (found.square().mean() + expected.square().mean()).backward()
    assert error(found, expected) < 1e-5 and error(gradients(ours), gradients(stock)) < 1e-5


def test_a_stored_buffer_is_loaded_and_exported(folder, tmp_path):
    class Buffered(LTXVideoTransformer3DModel):
        @classmethod
        def from_config(cls, config):
            model = super().from_config(config)
            model.proj_out.register_buffer("offset", torch.zeros(2))
            return model

    class WithBuffer(LTXVideo):
        transformer_class = Buffered

    file = shutil.copytree(folder, tmp_path / "base") / "transformer/diffusion_pytorch_model.safetensors"
    save_file(load_file(folder / file.relative_to(tmp_path / "base")) | {"proj_out.offset": torch.ones(2)}, file)
    model = WithBuffer().build(FAMILY.read_spec(str(tmp_path / "base")), ModelConfig(full=True)).load_weights(CPU)
    export.write(model, trained(model), tmp_path)
    assert model.proj_out.offset.tolist() == [1, 1]
    torch.testing.assert_close(load_file(tmp_path / "model/transformer" / file.name), load_file(file))


def test_a_hub_model_downloads_each_component_when_it_is_needed(folder, tmp_path, monkeypatch):
    snapshot, asked = tmp_path / "0123abc", []

    def download(repository, revision, allow_patterns):
        asked.extend(allow_patterns)
        for path in (path for pattern in allow_patterns for path in folder.rglob(pattern)):
            (target := snapshot / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", download)
    spec = FAMILY.read_spec("someone/tiny-ltx")
    model, _ = FAMILY.build(spec, ModelConfig(rank=4)), FAMILY.Encoder(spec)
    assert spec.identity == "someone/tiny-ltx" and not list(snapshot.rglob("*.safetensors"))
    found = model.load_weights(CPU)(*inputs())
    assert asked[-1] == "transformer/*" and len(list(snapshot.rglob("*.safetensors"))) == 1
    assert error(found, stock_velocity(stock_like(folder, model, full=True), *inputs())) < 1e-5


def test_editing_how_clips_are_encoded_renews_their_cache_alone(spec):
    class Edited(LTXVideo):
        def encode_video(self, vae, pixels):
            return vae.encode(pixels).latent_dist.mode()

    before, after = FAMILY.Encoder(spec), Edited().Encoder(spec)
    assert before.text_identity == after.text_identity and before.video_identity != after.video_identity


def test_every_family_implements_the_protocol():
    assert all(isinstance(family, families.Family) for family in (wan, hunyuan, FAMILY))


def test_what_it_cannot_do_is_refused_by_name(folder, spec, tiny_wan):
    class Misnamed(LTXVideo):
        blocks = ("layers",)

    class Unpacked(LTXVideo):
        def velocity(self, *arguments):
            return super().velocity(*arguments).flatten(2)

    model, two_ranks = FAMILY.build(spec, ModelConfig(rank=4)), SimpleNamespace(size=2)
    misdescribed = FAMILY.Encoder(replace(spec, spatial_scale=4))

    def encode():
        with misdescribed.video(CPU) as encode:
            encode({"video": torch.zeros(1, 32, 32, 3, dtype=torch.uint8)})

    mistakes = {
        "LTXVideo .* --sp-size 2": lambda: model.configure(CPU, torch.float32, sequence=two_ranks),
        "LTXVideo .* --base-precision fp8": lambda: model.configure(CPU, torch.float32, base_precision="fp8"),
        "LTXVideo .* --attention flash": lambda: FAMILY.build(spec, ModelConfig(attention="flash")),
        "Leave out --sparsity": lambda: model.use_sparsity(0.5),
        "Leave out `adapters`": lambda: model(*inputs(), adapters=()),
        "no default model": lambda: FAMILY.read_spec(None),
        "Leave out --base-model": lambda: FAMILY.read_spec(str(folder), str(folder)),
        "takes no start image": lambda: FAMILY.read_spec(str(folder), start_image=True),
        "is a WanPipeline.* one LTXVideoTransformer3DModel": lambda: FAMILY.read_spec(str(tiny_wan)),
        "precomputed latents": lambda: FAMILY.Encoder(spec).normalise(torch.zeros(4, 1, 1, 1)),
        "names `layers`.* It has: transformer_blocks": lambda: Misnamed().build(spec, ModelConfig()),
        "shaped like the latents": lambda: Unpacked().build(spec, ModelConfig()).load_weights(CPU)(*inputs()),
        r"latents of \[4, 1, 4, 4\].* implies \[4, 1, 8, 8\]": encode,
        "is a LTXPipeline.* --code FILE": lambda: families.of(str(folder)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()
