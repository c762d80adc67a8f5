"""From a prompt to frames and sound with an exported LoRA: our encoders and sampler against the stock pipelines."""

import numpy as np
import pytest
import torch
from diffusers import LTX2ImageToVideoPipeline, LTX2Pipeline
from PIL import Image
from transformers import audio_utils

from reeltune.common import data
from reeltune.common.models import lora, ltx2
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.ltx2 import sampling, sound
from reeltune.common.weights import export, lora_files
from tests.ltx2 import models
from tests.ltx2.models import slow
from tests.oracles import error, stir

CPU, SIZE = torch.device("cpu"), {"height": 32, "width": 64}
TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "net.2", "proj_in", "time_embed.linear")


@pytest.mark.parametrize(
    "version, image, file",
    [
        slow("2", False, lora_files.COMFYUI_FILE),
        ("2.3", True, lora_files.DIFFUSERS_FILE),
        slow("2.5", False, lora_files.DIFFUSERS_FILE),
        slow("2", True, lora_files.DIFFUSERS_FILE),
        slow("2.5", True, lora_files.COMFYUI_FILE),
    ],
)
def test_an_export_gives_our_sample_in_the_stock_pipeline(folders, tmp_path, monkeypatch, version, image, file):
    monkeypatch.setattr(sampling, "SKIPPED_BLOCK", 1)
    spec = ltx2.read_spec(str(folders(version)), start_image=image)
    model = stir(ltx2.build(spec, ModelConfig(rank=4, alpha=8, lora_targets=TARGETS)).load_weights(CPU))
    export.write(model, {name: x for name, x in model.named_parameters() if x.requires_grad}, tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 64, 3), np.uint8))
    picture.save(tmp_path / "first.png")
    media = {"image": tmp_path / "first.png"} if image else {}
    (prompt,) = data.encode_prompts(
        ltx2.Encoder(spec), CPU, ["a red ring"], frames=9, **SIZE, negative_prompt="blue", media=media
    )
    sampler = ltx2.Sampler(spec, model)
    latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, torch.Generator().manual_seed(3), 3)
    found = sampler.decode(latents)

    pipeline = (LTX2ImageToVideoPipeline if image else LTX2Pipeline).from_pretrained(folders(version))
    pipeline.load_lora_weights(tmp_path / "lora" / file)
    expected = pipeline(
        prompt="a red ring",
        negative_prompt="blue",
        **SIZE | ({"image": picture, "image_crf": 0} if image else {}),
        num_frames=9,
        frame_rate=models.FPS,
        num_inference_steps=3,
        spatio_temporal_guidance_blocks=[1],
        use_cross_timestep=version != "2",
        max_sequence_length=models.TEXT_TOKENS,
        generator=torch.Generator().manual_seed(3),
        output_type="pt",
    )
    assert (found.frames - 255 * expected.frames[0].permute(0, 2, 3, 1)).abs().max() < 0.6
    assert found.rate == (24000 if version == "2" else 48000) and error(found.sound, expected.audio[0]) < 1e-4

    again = lora.read(ltx2.Ltx2Transformer.meta_model(spec), tmp_path / "lora" / lora_files.COMFYUI_FILE)
    assert again.layers.keys() == {name for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def test_the_spectrogram_equals_an_independent_one():
    wave = np.random.default_rng(0).standard_normal(4000).astype(np.float32) * np.linspace(0, 1, 4000, dtype=np.float32)
    filters = audio_utils.mel_filter_bank(513, 64, 0, 8000, 16000, norm="slaney", mel_scale="slaney")
    window = audio_utils.window_function(1024)
    expected = audio_utils.spectrogram(wave, window, 1024, 160, mel_filters=filters, mel_floor=1e-5, log_mel="log")
    assert error(sound.log_mel(torch.from_numpy(wave)[None], 16000, 160, 64)[0], torch.from_numpy(expected).T) < 1e-4


def test_audio_latents_are_packed_and_normalised_as_the_stock_pipeline_does(folders):
    spec, pipeline = ltx2.read_spec(str(folders("2"))), LTX2Pipeline.from_pretrained(folders("2"))
    wave = torch.randn(2, 9000, generator=torch.Generator().manual_seed(0))
    with ltx2.Encoder(spec).video(CPU) as encode:
        found = encode({"video": torch.zeros(9, 32, 48, 3, dtype=torch.uint8), "audio": wave})["audio"]
    raw = pipeline.audio_vae.encode(sound.log_mel(wave, 16000, 160, 8)[None]).latent_dist.mode()
    assert found.shape == (round(9 / models.FPS * 25), 4)
    assert error(found, pipeline.prepare_audio_latents(latents=raw)[0, : len(found)]) < 1e-6
