"""Sample a video from a run, the way that it was trained, or from any model with or without LoRA files.

python recipes/generate.py --run runs/default --prompt "a red square moving left" --output out.mp4
python recipes/generate.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --lora style.safetensors --prompt "..."
python recipes/generate.py --high-noise-run runs/motion --low-noise-run runs/look --prompt "..."
python recipes/generate.py --run runs/causal --prompt "first shot" --then "second shot" --frames 961
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch

from reeltune.common import console, data, distill, rng
from reeltune.common.attention import Backend
from reeltune.common.causal import multishot, stages, stream
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges
from reeltune.common.memory import devices
from reeltune.common.models import families, inference, lora, user_code, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.quant import Precision, describe
from reeltune.common.run import launch
from reeltune.common.run.finished import read_run
from reeltune.common.weights import lora_files


@dataclass(frozen=True)
class Config(stream.StreamFlags):
    """Sample one video."""

    prompt: str
    """What the video should show."""
    output: Path = Path("out.mp4")
    """The video to write."""
    run: Path | None = None
    """A run folder, or one of its checkpoints. It supplies the model, the trained weights and the sizes."""
    model: str | None = None
    """A diffusers folder, a Hub id or a single transformer file. Default: the run's, or the bundled toy."""
    base_model: str | None = None
    """With a single file as --model: the diffusers folder or Hub id that has its VAE and text encoder."""
    lora: tuple[Path, ...] = ()
    """LoRA files, in any format that convert_lora.py reads. They add up, and add to a run's."""
    strength: Annotated[float, Range()] = 1.0
    """Multiplies the effect of every LoRA."""
    image: Path | None = None
    """The first frame, for image-to-video models and TI2V-5B."""
    negative_prompt: str | None = None
    """What guidance steers away from. Default: the run's, or nothing."""
    frames: int | None = None
    """Default: the run's, or the model's. So too for height and width."""
    height: int | None = None
    width: int | None = None
    steps: Annotated[int | None, Range(at_least=1)] = None
    """Solver steps. Default: the model's."""
    guidance: Annotated[float | None, Range(at_least=1)] = None
    """Guidance scale, as in diffusers: 1 is none. Default: the model's."""
    seed: int = 0
    """Picks the starting noise."""
    attention: Backend = "auto"
    """The dense attention kernel; auto takes the fastest present."""
    base_precision: Precision | None = None
    """Of the blocks' linear layers. Default: the run's, or bf16."""
    memory_gb: Annotated[float | None, Range(above=0)] = None
    """The GPU memory that it may use, in GiB. Default: all that is free."""
    sparsity: float | None = None
    """Of Wan's sparse attention. Default: what the weights were trained with."""
    control_video: Path | None = None
    """For Fun-Control: the pose, depth or edge video to follow."""
    reference_image: Path | None = None
    """For Fun-Control: a picture of the subject."""
    high_noise_run: Path | None = None
    """Take Wan 2.2's high-noise expert from this run, whatever --run says."""
    low_noise_run: Path | None = None
    """Take Wan 2.2's low-noise expert from this run."""
    high_noise_lora: tuple[Path, ...] = ()
    """LoRA files for the high-noise expert alone."""
    low_noise_lora: tuple[Path, ...] = ()
    """LoRA files for the low-noise expert alone."""
    extra: tuple[str, ...] = ()
    """Values for the columns that the run is conditioned on, each NAME=VALUE, such as "action=[1, 0]"."""
    code: tuple[Path, ...] = ()
    """Python files with the run's own model code, if they have moved or changed; or with the family of --model."""

    @property
    def any_run(self) -> Path | None:
        """The run that supplies the settings."""
        return self.run or self.high_noise_run or self.low_noise_run

    def check(self) -> None:
        """Refuse bad flags before anything is loaded."""
        check_ranges(self)
        if self.output.suffix.lower() != ".mp4" or self.output.is_dir():
            raise UserError(f"--output {self.output} must name an .mp4 file.")
        above = next(folder for folder in self.output.absolute().parents if folder.exists())
        if not (above.is_dir() and os.access(above, os.W_OK)):
            raise UserError(f"--output {self.output} cannot be written: {above} is no writable folder. Pick another.")


def with_run(cfg: Config, folder: Path | None, trained: bool = True) -> Config:
    """Fill in from a run what the flags leave open. With `trained` false, take the model that it started from."""
    if folder is None:
        return cfg
    run = read_run(folder)
    names = ("frames", "height", "width", "negative_prompt", "base_precision")
    from_run: dict[str, Any] = {name: run.settings.get(name) for name in names if getattr(cfg, name) is None}
    cfg = replace(cfg, **from_run)
    weights = run.weights if trained and run.has_weights else None
    if weights and run.settings["full"]:
        if cfg.model:
            raise UserError(f"The run {folder} trained a whole model, so --model has no part to play. Leave it out.")
        return replace(cfg, model=str(weights), base_model=None)
    if cfg.model is None:
        cfg = replace(cfg, model=run.settings["model"], base_model=run.settings["base_model"])
    return replace(cfg, lora=(weights, *cfg.lora)) if weights else cfg


def for_expert(cfg: Config, which: str) -> Config:
    """The flags as they apply to Wan 2.2's `high` or `low` noise expert."""
    expert = wan.EXPERTS[which]
    run, loras = getattr(cfg, f"{which}_noise_run"), getattr(cfg, f"{which}_noise_lora")
    if run and read_run(run).settings.get("experts", "both") not in (which, "both"):
        raise UserError(f"--{which}-noise-run {run} did not train the {which}-noise expert. Pass a run that did.")
    own = with_run(cfg, run or cfg.any_run, trained=bool(run or cfg.run))
    for path in own.lora:
        if not wan.has_expert_loras(path):
            raise UserError(f"{path} fits either expert. Pass it as --high-noise-lora or as --low-noise-lora.")
    paths = [*map(expert.own_lora, own.lora), *(expert.own_lora(path) or path for path in loras)]
    return replace(own, lora=tuple(path for path in paths if path))


def recorded_code(cfg: Config) -> dict[str, Any]:
    """Where the run's own family and conditioning modules are defined, if it has any."""
    code = read_run(cfg.any_run).about.get("code", {}) if cfg.any_run else {}
    if cfg.code and cfg.any_run and not code:
        raise UserError(f"The run {cfg.any_run} has no model code of its own. Leave out --code.")
    return code


def recorded_source(cfg: Config, entry: dict[str, str]) -> user_code.Source:
    """A source from run.json. A file that could have come with the run is imported only if --code names it."""
    assert cfg.any_run
    source, root = user_code.Source(**entry), read_run(cfg.any_run).folder
    root = root.parent.parent if root.parent.name in ("checkpoints", "exports") else root
    path = Path(source.file)
    if not cfg.code and (not path.is_absolute() or path.resolve().is_relative_to(root)):
        raise UserError(f"The run's code, {path}, may have come with the run. If you trust it, pass --code {path}")
    return source


def find_family(cfg: Config) -> families.Family[Any]:
    """The model's family: the one that the run recorded, the one in --code, or a built-in one."""
    if source := recorded_code(cfg).get("family"):
        return families.from_source(recorded_source(cfg, source), cfg.code)
    if cfg.code and not cfg.any_run:
        if len(cfg.code) > 1:
            raise UserError("Without --run, --code takes one file: the one that defines the family of --model.")
        return families.from_file(cfg.code[0])
    return families.of(cfg.model, cfg.base_model)


def load_conditioners(cfg: Config) -> list[user_code.Conditioner]:
    """The modules that the run trained to turn dataset columns into conditioning, with their weights."""
    for path in cfg.lora:
        if (path / "extras").is_dir():
            console.warn(f"--lora {path} takes only that run's LoRA. To use the modules in its extras/, pass --run.")
    modules = []
    for name, entry in recorded_code(cfg).get("conditioners", {}).items():
        assert cfg.any_run
        module = recorded_source(cfg, entry["source"]).load(cfg.code)(*entry["args"], **entry["kwargs"])
        modules.append(read_run(cfg.any_run).load_extra(name, module))
    return modules


def parse_extra(assignments: Sequence[str], columns: Mapping[str, tuple[int, ...] | None]) -> dict[str, Any]:
    """Parse `--extra NAME=VALUE ...` into a batch of one, with a value for each of `columns`."""
    extra: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f'--extra {assignment} is not NAME=VALUE. Quote a value with spaces: "action=[1, 0]".')
        if name not in columns:
            known = f"It takes: {', '.join(columns)}." if columns else "It needs a --run that trained a Conditioner."
            raise UserError(f"--extra {name}: the model has no such input. {known}")
        if name in extra:
            raise UserError(f"--extra gives {name} twice. Keep one.")
        shape = columns[name]
        extra[name] = [text] if shape is None else parse_numbers(name, text, shape)[None]
    for name, shape in columns.items():
        if name not in extra:
            raise UserError(f"This run was trained with the input `{name}`. Pass it as {example_flag(name, shape)}.")
    return extra


def parse_numbers(name: str, text: str, shape: tuple[int, ...]) -> torch.Tensor:
    """One --extra value as a tensor of this shape: fp32, like a column in training."""
    try:
        value = torch.tensor(json.loads(text), dtype=torch.float32)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise UserError(
            f"--extra {name}={text} is not a number or a list of numbers. Write {example_flag(name, shape)}."
        ) from None
    if value.shape != shape:
        raise UserError(
            f"--extra {name}={text} has the shape {list(value.shape)}, and the run was trained with {list(shape)}. "
            f"Write {example_flag(name, shape)}."
        )
    if not value.isfinite().all():
        raise UserError(f"--extra {name}={text} holds NaN or infinity. Give finite numbers.")
    return value


def example_flag(name: str, shape: tuple[int, ...] | None) -> str:
    """The flag with a value of the right kind, for error messages."""
    if shape is None:
        return f'--extra "{name}=TEXT"'
    zeros = str(torch.zeros(shape, dtype=torch.int).tolist())
    return f'--extra "{name}={zeros}"' if len(zeros) < 40 else f'--extra "{name}=[...]" with the shape {list(shape)}'


def read_spec(cfg: Config, experts: bool) -> Any:
    """Describe the model. With `experts`, a Wan model with one transformer uses it as both."""
    spec = find_family(cfg).read_spec(cfg.model, cfg.base_model, cfg.image is not None)
    return wan.with_experts(spec) if experts else spec


def best_device() -> torch.device:
    """The GPU if there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build(cfg: Config, spec: Spec, component: str) -> tuple[Transformer, dict[str, Any]]:
    """Build a transformer with its LoRAs on the meta device. Also returns its `metadata_of`."""
    dit = find_family(cfg).build(spec, ModelConfig(full=True, attention=cfg.attention), component)
    dit.requires_grad_(False)
    for index, path in enumerate(cfg.lora):
        lora.apply(dit, path, cfg.strength, f"lora{index}")
    metadata = metadata_of(cfg, dit)
    dit.use_sparsity(metadata.get("sparsity") if cfg.sparsity is None else cfg.sparsity)
    device = best_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    dit.configure(device, dtype, base_precision=cfg.base_precision or "bf16")
    return dit, metadata


def metadata_of(cfg: Config, dit: Transformer) -> dict[str, Any]:
    """The training settings in the headers of the weights and LoRAs: sparsity, timesteps, causal settings."""
    metadata = dict(dit.files().metadata)
    for path in cfg.lora:
        metadata |= lora_files.read_metadata(path)
    return metadata


def build_all(flags: Config) -> tuple[Config, Any, dict[str, Transformer], list[float] | None]:
    """Returns the completed flags, the spec, each transformer by component, and a distilled student's timesteps."""
    cfg = with_run(flags, flags.any_run)
    expert_flags = cfg.high_noise_run or cfg.low_noise_run or cfg.high_noise_lora or cfg.low_noise_lora
    spec = read_spec(cfg, experts=bool(expert_flags) or any(map(wan.has_expert_loras, cfg.lora)))
    built = {}
    if len(spec.transformers) == 1:
        built = {component: build(cfg, spec, component) for component in spec.transformers}
    else:
        for which, expert in wan.EXPERTS.items():
            own = for_expert(flags, which)
            built[expert.component] = build(own, spec.check_partner(read_spec(own, experts=True)), expert.component)
    timesteps, *others = (metadata.get("timesteps") for _, metadata in built.values())
    if any(other != timesteps for other in others):
        raise UserError("The two experts were not distilled for the same timesteps. Take both from one run.")
    if timesteps and (cfg.steps, cfg.guidance, flags.negative_prompt) != (None, None, None):
        raise UserError(
            f"This student always takes {len(timesteps)} steps, unguided. "
            "Leave out --steps, --guidance and --negative-prompt."
        )
    return cfg, spec, {component: dit for component, (dit, _) in built.items()}, timesteps


def is_causal(cfg: Config) -> bool:
    """Whether the model is causal, as far as the flags and local files show before anything is downloaded."""
    if cfg.block_frames is not None or (cfg.run and "block_frames" in read_run(cfg.run).settings):
        return True
    headers = [lora_files.read_metadata(path) for path in cfg.lora if not wan.has_expert_loras(path)]
    if cfg.model and Path(cfg.model).expanduser().exists():
        spec = read_spec(replace(cfg, image=None), experts=False)
        if spec.family == "wan" and len(spec.transformers) == 1:
            headers.append(wan.WanTransformer.meta_model(spec, *spec.transformers).files().metadata)
    return any(map(stream.StreamingConfig.from_metadata, headers))


def write_stream(cfg: Config, spec: Any, dit: Any, streaming: stream.StreamingConfig, frames_given: bool) -> None:
    """Sample a causal model block by block, in constant memory."""
    device = best_device()
    shots = stream.prompt_from_flags(cfg, spec, streaming, frames_given)
    stream.check_memory(dit, streaming, shots.size, device)
    prompt = multishot.encode_multishot_prompt(
        shots, streaming.blocks, streaming.scene_cut_prefix, cfg.negative_prompt or "", wan.Encoder(spec), device
    )
    sampler = stream.load_sampler(dit, streaming, shots.size, device)
    stream.write_video(cfg.output, prompt, shots.size[0], cfg.seed, sampler)


def encode_prompt(cfg: Config, spec: Spec) -> data.Prompt[Any]:
    """Encode the prompt, the negative prompt, and any start image or control video."""
    (prompt,) = data.encode_prompts(
        find_family(cfg).Encoder(spec),
        best_device(),
        [cfg.prompt],
        frames=spec.frames if cfg.frames is None else cfg.frames,
        height=spec.height if cfg.height is None else cfg.height,
        width=spec.width if cfg.width is None else cfg.width,
        negative_prompt=cfg.negative_prompt or "",
        media={"image": cfg.image, "control_video": cfg.control_video, "reference_image": cfg.reference_image},
    )
    return prompt


def write_clip(
    cfg: Config, spec: Spec, dits: dict[str, Transformer], timesteps: list[float] | None, prompt: data.Prompt[Any]
) -> None:
    """Sample all frames at once, with the family's solver or a distilled student's few steps."""
    inference.load(list(dits.values()), prompt.latent_shape, best_device())
    sampler = find_family(cfg).Sampler(spec, *dits.values())
    if timesteps:
        sampler = distill.FewStepSampler(lambda sigma: dits[spec.component_at(sigma)], timesteps, sampler)
    generator = rng.generator(cfg.seed, "sample", 0)
    latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, generator, cfg.steps, cfg.guidance)
    data.write_video(cfg.output, sampler.decode(latents), spec.fps)


def main(flags: Config) -> None:
    flags.check()
    conditioners = load_conditioners(flags)
    columns = {name: shape for module in conditioners for name, shape in module.columns.items()}
    extra = parse_extra(flags.extra, columns)
    # A causal model takes its start image as a given frame, even if the model that it was made from takes none.
    cfg, spec, dits, timesteps = build_all(replace(flags, image=None) if flags.image and is_causal(flags) else flags)
    cfg = replace(cfg, image=flags.image)
    metadata = metadata_of(cfg, dits["transformer"]) if dits.keys() == {"transformer"} else {}
    streaming = stream.resolve_config(cfg, metadata)

    device = best_device()
    if device.type == "cuda" and cfg.memory_gb:
        devices.cap(device, cfg.memory_gb)
    for component, dit in dits.items():
        attention = f"{dit.dense(device)} attention" if dit.sparsity is None else f"sparsity {dit.sparsity:g}"
        console.say(f"{component}: on {device} in {dit.compute_dtype}, with {attention}.")
        if dit.base_precision != "bf16":
            console.say(f"{component}: {describe(dit.block_list())}")

    if streaming:
        stages.check_model(spec)
        if conditioners:
            raise UserError("generate.py cannot stream a causal model that has a Conditioner. Sample it in its recipe.")
        if flags.negative_prompt and streaming.guidance_scale(spec) <= 1:
            console.warn("--negative-prompt has no effect, since this stream is not guided.")
        write_stream(cfg, spec, dits["transformer"], streaming, flags.frames is not None)
    else:
        prompt = replace(encode_prompt(cfg, spec), extra=extra)
        for module in conditioners:
            prompt = module.condition(prompt)
        write_clip(cfg, spec, dits, timesteps, prompt)
    console.say(f"Wrote {cfg.output}")


if __name__ == "__main__":
    launch(main, Config)
