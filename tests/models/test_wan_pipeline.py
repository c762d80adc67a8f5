"""Our encoders and sampler against stock diffusers' pipelines, and what the loader refuses."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanImageToVideoPipeline, WanPipeline
from PIL import Image
from safetensors.torch import load_file, save_file

from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from tests.oracles import error

CPU = torch.device("cpu")
CAPTION, NEGATIVE = "  a red &amp; blue\nsquare ", "green"


def frames(count):
    return torch.randint(256, (count, 32, 64, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize(
    "variant, with_image",
    [("t2v", False), ("i2v", True), pytest.param("ti2v", False, marks=pytest.mark.exhaustive), ("ti2v", True)],
)
def test_transformer_inputs_and_sample_equal_the_stock_pipeline(wan_folders, variant, with_image):
    folder, image = wan_folders(variant), frames(1)
    pipeline = (WanImageToVideoPipeline if with_image else WanPipeline).from_pretrained(folder)
    calls = []
    pipeline.transformer.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    start = {"image": Image.fromarray(image[0].numpy())} if with_image else {}
    expected = pipeline(
        prompt=CAPTION, negative_prompt=NEGATIVE, height=32, width=64, num_frames=9, num_inference_steps=4,
        generator=torch.Generator().manual_seed(5), output_type="pt", **start,
    ).frames[0]  # fmt: skip

    spec = wan.read_spec(str(folder), start_image=with_image)
    encoder = wan.Encoder(spec)
    with encoder.text(CPU) as encode:
        text, negative = ({"text": encoded["text"][None]} for encoded in encode([CAPTION, NEGATIVE]))
    with encoder.video(CPU) as encode:
        extras = {name: value[None] for name, value in encode({"image": image, "frames": torch.tensor(9)}).items()}
        trained_on = encode({"video": frames(9)})
    assert trained_on.keys() - {"latents"} == extras.keys()
    assert all(torch.equal(trained_on[name], value[0]) for name, value in extras.items())

    for ours, call in zip((text, negative), calls, strict=False):
        padded = F.pad(ours["text"], (0, 0, 0, 512 - ours["text"].shape[1]))
        assert error(padded, call["encoder_hidden_states"]) < 1e-5
    if variant == "i2v":
        assert error(extras["condition"], calls[0]["hidden_states"][:, 4:]) < 1e-5
        assert error(extras["image_embeds"], calls[0]["encoder_hidden_states_image"]) < 1e-5
    elif with_image:
        assert error(extras["first_frame"], calls[0]["hidden_states"][:, :, :1]) < 1e-5

    sampler = wan.Sampler(spec, wan.build(spec, ModelConfig()).load_weights(CPU))
    latents = sampler(text | extras, negative, spec.latent_shape(9, 32, 64), torch.Generator().manual_seed(5), 4)
    assert (sampler.decode(latents).permute(0, 3, 1, 2) - 255 * expected).abs().max() < 0.6


@pytest.mark.parametrize("variant", ["t2v", pytest.param("ti2v", marks=pytest.mark.exhaustive)])
def test_latents_are_the_stock_vaes_normalised(wan_folders, variant):
    pipeline = WanPipeline.from_pretrained(wan_folders(variant))
    pixels = pipeline.video_processor.preprocess_video([Image.fromarray(frame.numpy()) for frame in frames(5)])
    raw = pipeline.vae.encode(pixels).latent_dist.mean[0]
    mean, std = (torch.tensor(pipeline.vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    encoder = wan.Encoder(wan.read_spec(str(wan_folders(variant))))
    with encoder.video(CPU) as encode:
        assert error(encode({"video": frames(5)})["latents"], (raw - mean) / std) < 1e-5
    assert error(encoder.normalise(raw), (raw - mean) / std) < 1e-6


def edited(folder, tmp_path, component, edit):
    copy = shutil.copytree(folder, tmp_path / "model")
    (file,) = (copy / component).glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(weights)
    save_file(weights, file, {"format": "pt"})
    return copy


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda weights: weights.pop("blocks.1.attn1.to_q.bias"), "blocks.1.attn1.to_q.bias is missing"),
        (lambda weights: weights.update({"blocks.0.extra": torch.ones(1)}), "blocks.0.extra has no place"),
        (lambda weights: weights.update({"proj_out.bias": torch.ones(3)}), r"proj_out.bias is \[3\], not \[16\]"),
    ],
)
def test_loading_is_strict(tiny_wan, tmp_path, edit, message):
    spec = wan.read_spec(str(edited(tiny_wan, tmp_path, "transformer", edit)))
    with pytest.raises(UserError, match=message):
        wan.build(spec, ModelConfig())
    assert spec.identity != wan.read_spec(str(tiny_wan)).identity


def encode_text(folder):
    with wan.Encoder(wan.read_spec(str(folder))).text(CPU) as encode:
        return encode([CAPTION])[0]


@pytest.mark.parametrize(
    "edit, message",
    [
        (
            lambda weights: [w.zero_() for name, w in weights.items() if "shared" in name or "embed" in name],
            "all zeros",
        ),
        (lambda weights: weights.pop("encoder.final_layer_norm.weight"), "lacks 1 weights"),
    ],
)
def test_a_damaged_text_encoder_is_refused(tiny_wan, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        encode_text(edited(tiny_wan, tmp_path, "text_encoder", edit))


def test_an_untied_text_encoder_that_stores_its_embeddings_once(tiny_wan, tmp_path):
    """The published encoders are stored this way."""
    copy = edited(tiny_wan, tmp_path, "text_encoder", lambda weights: weights.pop("encoder.embed_tokens.weight", None))
    config = copy / "text_encoder" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    assert error(encode_text(copy), encode_text(tiny_wan)) == 0


def test_a_moved_model_keeps_its_identity(tiny_wan, tmp_path):
    moved = shutil.copytree(tiny_wan, tmp_path / "moved")
    assert wan.read_spec(str(moved)).identity == wan.read_spec(str(tiny_wan)).identity
