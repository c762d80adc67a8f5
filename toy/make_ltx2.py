"""Makes the bundled toy LTX-2. Each part leaves its weights in --work, and goes on from them if they are there.

python -m toy.make_ltx2 vaes           # minutes on a GPU
python -m toy.make_ltx2 transformer    # it learns the VAEs' guides, so the two can train side by side
python -m toy.make_ltx2 ship
python -m toy.make_ltx2 demo           # the demo clips with sound; seconds on a CPU
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
import tyro
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from reeltune import ASSETS
from reeltune.common import console, data, files, rng, schedulers
from reeltune.common.models.sound import VideoWithSound
from reeltune.common.run import cli
from toy import clips, ltx2, make, tones, vae
from toy.muon import Muon


@dataclass(frozen=True)
class Config:
    what: tyro.conf.Positional[Literal["vaes", "transformer", "ship", "demo"]]
    work: Path = Path("runs/toy/ltx2")
    assets: Path = ASSETS
    """Where the result goes."""
    seconds: float = 180
    """How long to train. The learning rate decays by the clock."""
    lr: float = 0.02
    batch_size: int = 96
    """The transformer's. The VAEs take an eighth of it."""
    pool: int = 8192
    """How many scenes the batches are drawn from."""
    graph: bool = True
    """Replay a step as a CUDA graph: so small a model is bound by kernel launches."""
    seed: int = 0


def main(cfg: Config) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if cfg.what == "demo":
        write_demo(cfg.assets / "demo-sound")
    elif cfg.what == "ship":
        ship(cfg)
    else:
        model = load(cfg, cfg.what).to(device)
        torch.manual_seed(cfg.seed)
        train(model, (vae_losses if cfg.what == "vaes" else flow_losses)(cfg, model, device), cfg, device)
        with files.atomic(cfg.work / f"{cfg.what}.safetensors") as draft:
            save_model(model, str(draft))


def load(cfg: Config, part: str) -> Any:
    """A part with the weights in --work, if it has any. The text models go with the transformer that learnt them."""
    torch.manual_seed(cfg.seed)
    if part == "vaes":
        model = nn.ModuleList([ltx2.video_vae(), ltx2.audio_vae()])
    else:
        model = nn.ModuleList([ltx2.transformer(), *(part.requires_grad_(False) for part in ltx2.text_models()[1:])])
    if (path := cfg.work / f"{part}.safetensors").exists():
        load_model(model, path)
    return model


def train(model: nn.Module, losses: Callable[[], Tensor], cfg: Config, device: torch.device) -> None:
    """Minimise the sum of `losses`, with Muon for the hidden weights and Adam for the rest."""
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    plain = ("table", "proj_in.weight", "proj_out.weight", "logits.weight", ".linear.weight")
    hidden = {name for name, weight in named.items() if weight.ndim > 1 and not name.endswith(plain)}
    muon = Muon([named[name] for name in sorted(hidden)])
    adam = torch.optim.Adam([w for name, w in named.items() if name not in hidden], betas=(0.9, 0.98), fused=True)

    def gradients() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, device.type == "cuda", cache_enabled=False):
            values = losses()
        model.zero_grad()
        values.sum().backward()
        nn.utils.clip_grad_norm_(named.values(), 0.1)
        return values.detach()

    start = time.monotonic()
    step_gradients = _as_graph(gradients) if cfg.graph and device.type == "cuda" else gradients
    for step in itertools.count(1):
        values = step_gradients()
        left = 1 - (time.monotonic() - start) / cfg.seconds
        if left <= 0:
            break
        rate = cfg.lr * min(step / 30, 1, left / 0.7)
        adam.param_groups[0]["lr"] = rate / 8
        muon.step(rate)
        adam.step()
        if step % 100 == 1:
            console.say(f"step {step}, {left:.0%} left: losses {' '.join(f'{x:.5f}' for x in values.tolist())}")
        elif step % 10 == 0:
            values.tolist()  # waits for the GPU, so that the clock tells its progress


def _as_graph(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
        function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def vae_losses(cfg: Config, vaes: Any, device: torch.device) -> Callable[[], Tensor]:
    """For each VAE, the encoder's distance from the guide and the error of decoding such latents with some noise."""
    count = max(1, cfg.batch_size // 8)
    scenes = clips.anything(cfg.pool, 13, clips.SIZE, rng.generator(cfg.seed, "scenes")).to(device)
    chords, pitches = max(2, cfg.pool // 8), torch.tensor(ltx2.OSCILLATORS, device=device)
    shape = chords, len(pitches)
    loudness = 0.5 * torch.rand(shape, device=device) * (torch.rand(shape, device=device) < 0.2)
    waves = tones.play(pitches.expand(shape), loudness, 0.6).sum(1)
    hiss = 10 ** (-6 + 4 * torch.rand(chords, 1, 1, device=device))  # as a codec leaves it
    mels = ltx2.log_mel(waves + hiss * torch.randn_like(waves))[:, :, :57]
    offset = (ltx2.LATENTS_MEAN / ltx2.LATENTS_STD).to(device)  # see `ltx2.denormalise`

    def errors(model: Any, given: Tensor, guide: Tensor, wanted: Tensor) -> list[Tensor]:
        channels, ones = guide.shape[1], [1] * (guide.ndim - 2)
        gain, level = torch.rand(2, len(guide), 1, *ones, device=device)
        latents, third = model.encoder(given)[:, :channels].float(), len(guide) // 3
        mixed = torch.cat([latents[:third], guide[third:]])  # so the decoder need not wait for the encoder
        noisy = mixed * (0.85 + 0.35 * gain) + vae.MAX_NOISE * level * torch.randn_like(guide)
        decoded = model.decoder(noisy + offset[:channels].view(-1, *ones)).float()
        pixel_error = F.mse_loss(decoded, wanted) + 0.1 * F.l1_loss(decoded, wanted)
        return [F.mse_loss(latents, guide), pixel_error]

    def losses() -> Tensor:
        rows = torch.randint(cfg.pool, (count,), device=device)
        some = clips.Scenes(scenes.shape[rows], scenes.colour[rows], scenes.centre[rows], clips.SIZE)
        pixels, mel = vae.to_pixels(clips.render(some)), mels[rows % chords]
        video = errors(vaes[0], vae.as_if_compressed(pixels, None), ltx2.video_guide(some), pixels)
        audio = errors(vaes[1], mel, ltx2.audio_guide(mel), mel.clamp(min=-5))
        return torch.stack([*video, *(0.1 * error for error in audio)])

    return losses


def flow_losses(cfg: Config, parts: Any, device: torch.device) -> Callable[[], Tensor]:
    """The flow-matching losses of the video's and the audio's guides, through diffusers' own forward pass."""
    (dit, gemma, connectors), count = parts, cfg.batch_size
    prompts, distinct = clips.prompts(cfg.pool), 48
    scenes = clips.stage(prompts, clips.FRAMES, clips.SIZE, rng.generator(cfg.seed, "scenes"))
    videos = ltx2.video_guide(scenes.to(device))
    waves = tones.for_prompts(prompts[: 4 * distinct], clips.FRAMES, rng.generator(cfg.seed, "tones"))
    sounds = ltx2.audio_guide(ltx2.log_mel(waves.to(device))).transpose(1, 2).flatten(2)
    captions = [prompt.caption for prompt in clips.prompts(distinct)] + [""]
    tokens = ltx2.text_models()[0](captions, padding="max_length", padding_side="left", return_tensors="pt").to(device)
    hidden = gemma(tokens.input_ids, tokens.attention_mask, output_hidden_states=True).hidden_states
    texts = connectors(torch.stack(hidden, -1), tokens.attention_mask)[:2]
    grid = videos.shape[2:]
    positions = {
        "video_coords": dit.rope.prepare_video_coords(count, *grid, device, clips.FPS),
        "audio_coords": dit.audio_rope.prepare_audio_coords(count, sounds.shape[1], device),
    }
    videos, in_first_frame = videos.flatten(2).mT, torch.arange(grid.numel(), device=device) < grid[1:].numel()
    slot = torch.arange(count, device=device)
    dropped, given, joined = slot % 10 == 9, (slot % 7 == 6)[:, None] & in_first_frame, (slot % 9 < 8)[:, None, None]
    for block in dit.transformer_blocks:  # some samples train the isolated pass, which silent clips and guidance use
        for attention in (block.audio_to_video_attn, block.video_to_audio_attn):
            attention.register_forward_hook(lambda _module, _inputs, output: output * joined)

    def losses() -> Tensor:
        rows = torch.randint(cfg.pool, (count,), device=device)
        sigma, audio_sigma = schedulers.shift(torch.rand(2, count, device=device), 5.0)
        levels, video, audio = sigma[:, None] * ~given, videos[rows], sounds[rows % len(sounds)]
        noise, audio_noise = torch.randn_like(video), torch.randn_like(audio)
        noisy = video.lerp(noise, levels[..., None]), audio.lerp(audio_noise, audio_sigma[:, None, None])
        text = [table[(rows % distinct).masked_fill(dropped, distinct)] for table in texts]
        times = [1000 * level for level in (levels, audio_sigma, sigma, audio_sigma)]
        velocities = dit(*noisy, *text, *times, **positions, use_cross_timestep=True, return_dict=False)
        video_error = ((velocities[0] - (noise - video)).square() * ~given[..., None]).mean()
        return torch.stack([video_error, 0.3 * F.mse_loss(velocities[1].float(), audio_noise - audio)])

    return losses


def ship(cfg: Config) -> None:
    """Put the pipeline together, stored in fp16 to keep the repository small."""
    (video, audio), (dit, gemma, connectors) = load(cfg, "vaes"), load(cfg, "transformer")
    for model in (video, audio):
        ltx2.denormalise(model, model.encoder.conv_out.conv, model.decoder.conv_in.conv)
    video, audio, dit, connectors = map(nn.Module.half, (video, audio, dit, connectors))  # Gemma would load as stored
    with files.atomic(cfg.assets / "toy-ltx2") as draft:
        ltx2.pipeline(video, audio, dit, (ltx2.text_models()[0], gemma, connectors)).save_pretrained(draft)
        make.write_hints(draft, ltx2, ltx2.DEFAULTS)
    console.say(f"Wrote {cfg.assets / 'toy-ltx2'}. benchmarks/quality_ltx2.py measures it.")


def write_demo(folder: Path, count: int = make.DEMO_CLIPS) -> None:
    """Rings, with their tone."""
    prompts, generator = clips.prompts(count, (clips.CONCEPT,)), rng.generator(0, "demo")
    videos = clips.render(clips.stage(prompts, clips.FRAMES, clips.SIZE, generator))
    sounds = tones.for_prompts(prompts, clips.FRAMES, generator)[:, :1]
    with files.atomic(folder) as draft:
        for number, (prompt, video, sound) in enumerate(zip(prompts, videos, sounds, strict=True)):
            data.write_video(draft / f"{number:02d}.mp4", VideoWithSound(video, sound, tones.RATE), clips.FPS)
            (draft / f"{number:02d}.txt").write_text(f"{prompt.caption}\n")


if __name__ == "__main__":
    cli.launch(main, Config)
