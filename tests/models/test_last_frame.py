"""First-and-last-frame conditioning, against diffusers' image-to-video pipeline."""

from dataclasses import replace

import pytest
import torch
from diffusers import WanImageToVideoPipeline
from PIL import Image

from recipes import wan_lora
from reeltune.common import data
from reeltune.common.data.media import video
from reeltune.common.data.media.probe import probe_path
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import cli
from tests import tiny
from tests.oracles import error

CPU, CAPTION = torch.device("cpu"), "a red square moving left"


@pytest.mark.parametrize("variant", ["flf-i2v", "moe-i2v", pytest.param("i2v", marks=pytest.mark.exhaustive)])
def test_inputs_and_sample_equal_the_stock_pipeline(wan_folders, tmp_path, variant):
    folder = wan_folders(variant)
    clip = torch.randint(256, (9, 32, 64, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    first, last = (Image.fromarray(clip[index].numpy()) for index in (0, -1))
    pipeline, calls = WanImageToVideoPipeline.from_pretrained(folder), []
    pipeline.transformer.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    if variant == "i2v":  # the pipeline would give CLIP both images, which this model has no place for
        embed = pipeline.encode_image
        pipeline.encode_image = lambda images, device: embed(images[0], device)
    expected = pipeline(
        first, CAPTION, "", 32, 64, 9, 4, 3.0, last_image=last, generator=torch.Generator().manual_seed(5),
        output_type="latent",
    ).frames  # fmt: skip

    spec = wan.read_spec(str(folder), last_image=variant != "flf-i2v")
    media = {"image": tmp_path / "first.png", "last_image": tmp_path / "last.png"}
    first.save(media["image"]), last.save(media["last_image"])
    (prompt,) = data.encode_prompts(wan.Encoder(spec), CPU, [CAPTION], frames=9, height=32, width=64, media=media)
    with wan.Encoder(spec).video(CPU) as encode:
        trained_on = {name: tensor[None] for name, tensor in encode({"video": clip}).items()}
    for conditioning in (prompt.conditioning, trained_on):
        assert error(conditioning["condition"], calls[0]["hidden_states"][:, 4:]) < 1e-5
        if variant != "moe-i2v":
            assert error(conditioning["image_embeds"][0], calls[0]["encoder_hidden_states_image"].flatten(0, 1)) < 1e-5

    spec = replace(spec, shift=pipeline.scheduler.config.flow_shift)
    dits = [wan.build(spec, ModelConfig(), component).load_weights(CPU) for component in spec.transformers]
    noise = torch.Generator().manual_seed(5)
    latents = wan.Sampler(spec, *dits)(prompt.conditioning, prompt.negative, prompt.latent_shape, noise, 4, 3.0)
    assert error(latents, expected) < 1e-4


def test_a_runs_samples_end_on_the_last_frame_of_their_window(wan_folders, tmp_path):
    clips = tiny.clip_folder(tmp_path / "clips", count=1, frames=9)
    flags = f"--model {wan_folders('i2v')} --data {clips} --output {tmp_path}/run --height 32 --width 32 --frames 5"
    cfg = cli.parse(wan_lora.Config, f"{flags} --last-frame --steps 1 --eval-every 0 --rank 2".split())
    spec = wan.read_spec(cfg.model, last_image=cfg.last_frame)
    prepared = data.prepare(cfg.for_model(spec), wan.Encoder(spec), World.single(CPU))
    file = probe_path(str(clips / "clip0.mp4"), 16)
    with wan.Encoder(spec).video(CPU) as encode:
        expected = encode({"video": torch.from_numpy(video.read(file.media, file.info, (5, 32, 32), 16))})
    for conditioning in (prepared.prompts[0].conditioning, next(iter(prepared.at(1))).conditioning):
        assert error(conditioning["condition"][0], expected["condition"]) < 1e-5
    assert wan.Encoder(spec).video_identity != wan.Encoder(wan.read_spec(cfg.model)).video_identity


def test_mistakes(wan_folders, tmp_path):
    for variant in ("t2v", "ti2v"):
        with pytest.raises(UserError, match="takes no last frame"):
            wan.read_spec(str(wan_folders(variant)), last_image=True)
    encoder = wan.Encoder(wan.read_spec(str(wan_folders("flf-i2v"))))
    with pytest.raises(UserError, match="needs --last-image"):
        data.encode_prompts(encoder, CPU, [CAPTION], frames=9, height=32, width=32, media={"image": tmp_path / "a.png"})
