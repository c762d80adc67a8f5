"""Our encoders and sampler against the stock HunyuanVideo pipeline."""

import json
import shutil

import pytest
import torch
from diffusers import HunyuanVideoPipeline
from safetensors.torch import load_file, save_file

from reeltune.common.errors import UserError
from reeltune.common.models import hunyuan
from reeltune.common.models.config import ModelConfig
from tests import tiny_hunyuan

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def pipeline(folder):
    return HunyuanVideoPipeline.from_pretrained(folder)


def conditioning(spec, caption):
    with hunyuan.Encoder(spec).text(CPU) as encode:
        (encoded,) = encode([caption])
    return {name: value[None] for name, value in encoded.items()} | {
        "text_lengths": torch.tensor([len(encoded["text"])])
    }


def test_captions_encode_as_in_the_pipeline(folder, pipeline):
    captions = ["", "a red square {moving} left", "ball " * 199, "up down " * 200]
    with hunyuan.Encoder(hunyuan.read_spec(str(folder))).text(CPU) as encode:
        encoded = encode(captions)
    text, pooled, mask = pipeline.encode_prompt(captions)
    assert [len(one["text"]) for one in encoded] == mask.sum(1).tolist() == [1, 6, 200, 256]
    for i, one in enumerate(encoded):
        torch.testing.assert_close(one["text"], text[i][mask[i].bool()], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(one["pooled"], pooled[i])


def test_a_tokenizer_labelled_as_llama_2s_is_read_as_its_file_says(folder, tmp_path):
    config = shutil.copytree(folder, tmp_path / "model") / "tokenizer" / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    specs = (hunyuan.read_spec(str(path)) for path in (folder, tmp_path / "model"))
    torch.testing.assert_close(*(conditioning(spec, "a red ball") for spec in specs), rtol=0, atol=0)


@pytest.mark.parametrize("size", [(1, 16, 32), (25, 16, 16), (5, 16, 272)], ids=["still", "long", "wide"])
def test_clips_encode_in_the_vaes_own_tiles(folder, pipeline, size):
    spec = hunyuan.read_spec(str(folder))
    frames = torch.randint(256, (*size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    encoder = hunyuan.Encoder(spec)
    with encoder.video(CPU) as encode:
        latents = encode({"video": frames})["latents"]
    pipeline.vae.enable_tiling()
    with torch.no_grad():
        raw = pipeline.vae.encode(frames.permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()[0]
    assert latents.shape == spec.latent_shape(*size)
    torch.testing.assert_close(latents, raw * 0.476986, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(encoder.normalise(raw), raw * 0.476986)


@pytest.mark.parametrize(
    "embedded", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["embedded-guidance", "two-passes"]
)
def test_a_sample_equals_the_pipelines(folder, tmp_path, embedded):
    folder = folder if embedded else tiny_hunyuan.hunyuan_folder(tmp_path, guidance_embeds=False)
    spec = hunyuan.read_spec(str(folder))
    sampler = hunyuan.Sampler(spec, hunyuan.build(spec, ModelConfig(full=True)).load_weights(CPU))
    prompts = conditioning(spec, "a red ball"), conditioning(spec, "blue")
    latents = sampler(*prompts, spec.latent_shape(9, 32, 48), torch.Generator().manual_seed(3), steps=4)

    pipeline = HunyuanVideoPipeline.from_pretrained(folder)
    options = {"prompt": "a red ball", "height": 32, "width": 48, "num_frames": 9, "num_inference_steps": 4}
    options |= {} if embedded else {"negative_prompt": "blue", "true_cfg_scale": 6.0}
    expected = pipeline(**options, generator=torch.Generator().manual_seed(3), output_type="latent").frames
    torch.testing.assert_close(latents, expected, atol=1e-3, rtol=1e-3)
    frames = pipeline(**options, generator=torch.Generator().manual_seed(3), output_type="np").frames[0]
    assert (sampler.decode(latents) - 255 * torch.from_numpy(frames)).abs().max() < 1


def test_other_models_are_refused(folder, tiny_wan, tmp_path):
    with pytest.raises(UserError, match=r"wan_lora\.py"):
        hunyuan.read_spec(str(tiny_wan))
    config = shutil.copytree(folder, tmp_path / "i2v") / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"image_condition_type": "token_replace"}))
    with pytest.raises(UserError, match="image-to-video"):
        hunyuan.read_spec(str(tmp_path / "i2v"))


def test_encoders_that_would_lose_the_caption_are_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    file = copy / "text_encoder" / "model.safetensors"
    save_file({name: 0 * tensor for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(UserError, match="all zeros"):
        conditioning(hunyuan.read_spec(str(copy)), "a ball")
    tiny_hunyuan.tokenizer(1).save_pretrained(copy / "tokenizer")
    with pytest.raises(UserError, match="95 tokens"):
        conditioning(hunyuan.read_spec(str(copy)), "a ball")
