"""Sample videos from a run, the way that it was trained, or from any model with or without LoRA files.

python recipes/generate.py --run runs/default --prompt "a red square moving left" --output out.mp4
python recipes/generate.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --lora style.safetensors --prompt "..."
python recipes/generate.py --run runs/mine --prompt "a fox" "an owl" --seed 1 2 --checkpoints all --output compare/
python recipes/generate.py --high-noise-run runs/motion --low-noise-run runs/look --prompt "..."
python recipes/generate.py --run runs/causal --prompt "first shot" --then "second shot" --frames 961
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, product
from pathlib import Path
from typing import Annotated, Any

from reeltune.common import console, data, distill, rng
from reeltune.common.attention import Backend
from reeltune.common.causal import multishot, origins, stages, stream
from reeltune.common.data import captions
from reeltune.common.data.media.writer import check_video_size
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges, flag
from reeltune.common.memory import devices
from reeltune.common.memory.preflight import best_device, default_dtype
from reeltune.common.models import config, families, inference, lora, wan
from reeltune.common.models.transformer import Transformer
from reeltune.common.quant import Precision, describe
from reeltune.common.run import launch
from reeltune.common.run.finished import Finished, read_run
from reeltune.common.weights import lora_files
from reeltune.tools import comparison, run_code
from reeltune.tools.comparison import listed


@dataclass(frozen=True)
class Config(stream.StreamFlags, config.ModelFiles):
    """Sample one video, or several with a page that compares them."""

    prompt: str | tuple[str, ...]
    """What the video should show, in quotes. Several prompts give a video each."""
    output: Path = Path("out.mp4")
    """The video to write. Several go into a folder of this name, without the .mp4."""
    run: Path | None = None
    """A run folder, or one of its checkpoints. It supplies the model, the trained weights and the sizes."""
    model: str | None = None
    """A diffusers folder, a Hub id or a single transformer file. Default: the run's, or the bundled toy."""
    base_model: str | None = None
    """With a single file as --model: the diffusers folder or Hub id that has its VAE and text encoder."""
    lora: tuple[Path, ...] = ()
    """LoRA files, in any format that convert_lora.py reads. They add up, and add to a run's."""
    strength: Annotated[float | tuple[float, ...], Range()] = 1.0
    """Multiplies the LoRAs' effect: one value for all, or one each for the run, --lora and the experts' LoRAs."""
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
    seed: int | tuple[int, ...] = 0
    """Picks the starting noise. Several seeds give a video each."""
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
    shift: Annotated[float | None, Range(above=0)] = None
    """The timestep shift: a larger one spends more steps at high noise. Default: the model's."""
    checkpoints: tuple[str, ...] = ()
    """Compare these steps of --run: numbers, `best`, or `all` for every step that still has weights."""
    compare_strengths: Annotated[tuple[float, ...], Range()] = ()
    """Compare these strengths of the first LoRA, which is the run's if there is one. 0 shows the model without it."""
    last_image: Path | None = None
    """The last frame, for Wan's image-to-video models."""

    @property
    def any_run(self) -> Path | None:
        """The run that supplies the settings."""
        return self.run or self.high_noise_run or self.low_noise_run

    def check(self) -> None:
        """Refuse bad flags before anything is loaded."""
        check_ranges(self)
        if len(listed(self.prompt)) > 1 and not any(" " in prompt for prompt in listed(self.prompt)):
            console.warn(f"each word of --prompt {' '.join(self.prompt)} is a prompt. Quote them to make one.")
        if self.checkpoints and (not self.run or self.high_noise_run or self.low_noise_run):
            raise UserError("--checkpoints compares the steps of one run. Name it with --run alone.")
        for path in self.lora:
            if (path / "extras").is_dir():
                console.warn(f"--lora {path} takes only that run's LoRA. For the modules in its extras/, pass --run.")


Runs = dict[str, Finished]
"""The runs that the flags name, by the flag's name. Where it is optional, a function reads them itself."""


@dataclass(frozen=True)
class Model:
    """One set of weights on the meta device, with all that says how it is sampled."""

    cfg: Any
    """The flags, completed from the run."""
    family: families.Family[Any]
    spec: Any
    dits: dict[str, Any]
    """Each transformer by its component's name."""
    triggers: list[str]
    timesteps: list[float] | None
    """Those of a distilled student."""
    streaming: stream.StreamingConfig | None = None


def read_runs(flags: Config) -> Runs:
    folders = {name: getattr(flags, name) for name in ("run", "high_noise_run", "low_noise_run")}
    return {name: read_run(folder, flag(name)) for name, folder in folders.items() if folder}


def main_run(runs: Runs) -> Finished | None:
    """The run that supplies the settings: --run, or else an expert's."""
    return next(iter(runs.values()), None)


def lora_strengths(flags: Config, runs: Runs) -> list[tuple[str, float]]:
    """For each LoRA, the flag that gives it and its strength."""
    names = [name for name, run in runs.items() if run.has_weights and not run.settings["full"]]
    names += [name for name in ("lora", "high_noise_lora", "low_noise_lora") for _ in getattr(flags, name)]
    if (given := len(listed(flags.strength))) not in (1, len(names) or 1):
        sources = ", ".join(map(flag, names)) or "there is none"
        raise UserError(f"--strength has {given} values. Give one, or one for each LoRA: {sources}.")
    return list(zip(names, cycle(listed(flags.strength)), strict=False))


def with_run(cfg: Config, folder: Path | Finished | None, trained: bool = True) -> Config:
    """Fill in from a run what the flags leave open. With `trained` false, take the model that it started from."""
    if folder is None:
        return cfg
    run = folder if isinstance(folder, Finished) else read_run(folder)
    settings, full = run.settings, run.settings["full"]
    names = ["frames", "height", "width", "negative_prompt", "base_precision", *([] if full else ["origin"])]
    from_run: dict[str, Any] = {name: settings.get(name) for name in names if getattr(cfg, name) is None}
    cfg = replace(cfg, **from_run)
    weights = run.weights if trained and run.has_weights else None
    if weights and full:
        if cfg.model:
            raise UserError(f"The run {run.folder} trained a whole model, so it takes no --model. Leave it out.")
        return replace(cfg, model=str(weights), base_model=None)
    if cfg.model is None:
        cfg = replace(cfg, model=settings["model"], base_model=settings["base_model"], **cfg.files_from(settings))
    return replace(cfg, lora=(weights, *cfg.lora)) if weights else cfg


def for_expert(cfg: Config, which: str, runs: Runs | None = None) -> Config:
    """The flags as they apply to Wan 2.2's `high` or `low` noise expert."""
    runs = runs or read_runs(cfg)
    expert, run_flag, lora_flag = wan.EXPERTS[which], f"{which}_noise_run", f"{which}_noise_lora"
    if run_flag not in runs:
        run_flag = "run"
    elif runs[run_flag].settings.get("experts", "both") not in (which, "both"):
        folder = runs[run_flag].folder
        raise UserError(f"{flag(run_flag)} {folder} did not train the {which}-noise expert. Pass a run that did.")
    own = with_run(cfg, runs.get(run_flag, main_run(runs)), trained=run_flag in runs)
    for path in own.lora:
        if not wan.has_expert_loras(path):
            raise UserError(f"{path} fits either expert. Pass it as --high-noise-lora or as --low-noise-lora.")
    paths = [*map(expert.own_lora, own.lora), *(expert.own_lora(path) or path for path in getattr(cfg, lora_flag))]
    strengths = [strength for name, strength in lora_strengths(cfg, runs) if name in (run_flag, "lora", lora_flag)]
    used = [(path, strength) for path, strength in zip(paths, strengths, strict=True) if path]
    return replace(own, lora=tuple(path for path, _ in used), strength=tuple(strength for _, strength in used))


def find_family(cfg: Config, runs: Runs | None = None) -> families.Family[Any]:
    """The model's family: the one that the run recorded, the one in --code, or a built-in one."""
    run = main_run(runs or read_runs(cfg))
    if family := run_code.own_family(run, cfg.code):
        return family
    if cfg.model is None and run and run.family:
        return families.named(run.family)  # it trained that family's bundled toy
    return families.of(cfg.model, cfg.base_model)


def read_spec(cfg: Config, experts: bool, runs: Runs | None = None) -> Any:
    """Describe the model. With `experts`, a Wan model with one transformer uses it as both."""
    spec = config.read_spec(find_family(cfg, runs), cfg, cfg.image is not None, cfg.last_image is not None)
    spec = origins.with_weights(spec, cfg.origin)
    spec = spec.with_shift(cfg.shift) if cfg.shift else spec
    return wan.with_experts(spec) if experts else spec


def build(cfg: Config, spec: Any, component: str, runs: Runs | None = None) -> tuple[Transformer, dict[str, Any]]:
    """Build a transformer with its LoRAs on the meta device. Also returns its `metadata_of`."""
    dit = find_family(cfg, runs).build(spec, config.ModelConfig(full=True, attention=cfg.attention), component)
    dit.requires_grad_(False)
    for index, (path, strength) in enumerate(zip(cfg.lora, cycle(listed(cfg.strength)), strict=False)):
        lora.apply(dit, path, strength, f"lora{index}")
    metadata, device = metadata_of(cfg, dit), best_device()
    dit.use_sparsity(metadata.get("sparsity") if cfg.sparsity is None else cfg.sparsity)
    if isinstance(dit, wan.WanTransformer):
        dit.sparse_neighbours = metadata.get("sparse_neighbours", False)
    dit.configure(device, default_dtype(device), base_precision=cfg.base_precision or "bf16")
    return dit, metadata


def metadata_of(cfg: Config, dit: Transformer) -> dict[str, Any]:
    """The training settings in the headers of the weights and LoRAs: sparsity, timesteps, causal settings."""
    metadata = dict(dit.files().metadata)
    for path in cfg.lora:
        metadata |= lora_files.read_metadata(path)
    return origins.complete(metadata, cfg, dit)


def build_model(flags: Config, runs: Runs) -> Model:
    """Find the model that the flags and runs name, and build its transformers."""
    cfg = with_run(flags, main_run(runs))
    expert_flags = cfg.high_noise_run or cfg.low_noise_run or cfg.high_noise_lora or cfg.low_noise_lora
    spec = read_spec(cfg, bool(expert_flags) or any(map(wan.has_expert_loras, cfg.lora)), runs)
    for run in runs.values():
        if not run.settings["full"]:
            run.check_model(read_spec(with_run(flags, run), experts=False, runs=runs), chosen=flags.model is not None)
    parts = dict.fromkeys(spec.transformers, (cfg, spec))
    if len(parts) > 1:  # each expert may come from another run, and so from another model
        for which, expert in wan.EXPERTS.items():
            own = for_expert(flags, which, runs)
            parts[expert.component] = own, spec.check_partner(read_spec(own, experts=True, runs=runs))
    built = {component: build(*part, component, runs) for component, part in parts.items()}
    dits = {component: dit for component, (dit, _) in built.items()}
    timesteps, *others = (metadata.get("timesteps") for _, metadata in built.values())
    if any(other != timesteps for other in others):
        raise UserError("The two experts were not distilled for the same timesteps. Take both from one run.")
    if timesteps and (cfg.steps, cfg.guidance, cfg.shift, flags.negative_prompt) != (None,) * 4:
        raise UserError(
            f"This student always takes {len(timesteps)} steps, unguided. "
            "Leave out --steps, --guidance, --shift and --negative-prompt."
        )
    headers = [lora_files.read_metadata(path) for own, _ in parts.values() for path in own.lora]
    headers += [dit.files().metadata for dit in dits.values()]
    triggers = list(dict.fromkeys(word for header in headers for word in header.get("trigger", ())))
    return Model(cfg, find_family(cfg, runs), spec, dits, triggers, timesteps)


def build_all(flags: Config) -> tuple[Config, Any, dict[str, Transformer], list[float] | None]:
    """For other scripts: the completed flags, the spec, each transformer by component, and a student's timesteps."""
    model = build_model(flags, read_runs(flags))
    return model.cfg, model.spec, model.dits, model.timesteps


def is_causal(cfg: Config, runs: Runs | None = None) -> bool:
    """Whether the model is causal, as far as the flags and local files show before anything is downloaded."""
    runs = runs or read_runs(cfg)
    trained_causal = "run" in runs and "block_frames" in runs["run"].settings
    if trained_causal or cfg.block_frames is not None or cfg.origin in origins.STREAMING:
        return True
    headers = [lora_files.read_metadata(path) for path in cfg.lora if not wan.has_expert_loras(path)]
    if cfg.model and Path(cfg.model).expanduser().exists():
        spec = read_spec(replace(cfg, image=None), experts=False, runs=runs)
        if spec.family == "wan" and len(spec.transformers) == 1:
            headers.append(wan.WanTransformer.meta_model(spec, *spec.transformers).files().metadata)
    return any(map(stream.StreamingConfig.from_metadata, headers))


def prepare(flags: Config, runs: Runs) -> Model:
    """`build_model`, and then decide whether it streams. Refuses flags that do not suit it."""
    # A causal model takes its start image as a given frame, even if the model that it was made from takes none.
    model = build_model(replace(flags, image=None) if flags.image and is_causal(flags, runs) else flags, runs)
    cfg = replace(model.cfg, image=flags.image)
    metadata = metadata_of(cfg, model.dits["transformer"]) if model.dits.keys() == {"transformer"} else {}
    if streaming := stream.resolve_config(cfg, metadata):
        stages.check_model(model.spec)
        if cfg.shift and streaming.sigmas:
            raise UserError("This student has its own timesteps. Leave out --shift.")
        if flags.negative_prompt and streaming.guidance_scale(model.spec) <= 1:
            console.warn("--negative-prompt has no effect, since this stream is not guided.")
        streaming = replace(streaming, shift=cfg.shift or streaming.shift)
    elif not (cfg.origin or cfg.timesteps):
        origins.warn_if_unnamed(cfg.model, *cfg.lora)
    return replace(model, cfg=cfg, streaming=streaming)


def encode(model: Model, flags: Config) -> tuple[list[data.Prompt[Any]], stream.VideoSize]:
    """Encode the prompts, the negative prompt and any pictures. Also returns the videos' frames, height and width."""
    cfg, spec, streaming = model.cfg, model.spec, model.streaming
    encoder, negative = model.family.Encoder(spec), cfg.negative_prompt or ""
    texts = captions.for_sampling(listed(cfg.prompt), model.triggers)
    size = {name: getattr(spec if vars(cfg)[name] is None else cfg, name) for name in ("frames", "height", "width")}
    check_video_size(size["height"], size["width"])
    if streaming:
        flags_of_each = (replace(cfg, prompt=text) for text in texts)
        scenes = [stream.prompt_from_flags(one, spec, streaming, flags.frames is not None) for one in flags_of_each]
        stream.check_memory(model.dits["transformer"], streaming, scenes[0].size, best_device())
        rest = streaming.blocks, streaming.scene_cut_prefix, negative, encoder, best_device()
        return multishot.encode_multishot_prompts(scenes, *rest), scenes[0].size
    media = {name: vars(cfg)[name] for name in ("image", "last_image", "control_video", "reference_image")}
    prompts = data.encode_prompts(encoder, best_device(), texts, **size, negative_prompt=negative, media=media)
    return prompts, (size["frames"], size["height"], size["width"])


def load(model: Model, size: stream.VideoSize) -> Callable[[Path, data.Prompt[Any], int], None]:
    """Load the weights. Returns a function that writes the video for a prompt and a seed."""
    cfg, spec, dits, device = model.cfg, model.spec, model.dits, best_device()
    for component, dit in dits.items():
        attention = f"{dit.dense(device)} attention" if dit.sparsity is None else f"sparsity {dit.sparsity:g}"
        console.say(f"{component}: on {device} in {dit.compute_dtype}, with {attention}.")
        if dit.base_precision != "bf16":
            console.say(f"{component}: {describe(dit.block_list())}")
    if model.streaming:  # block by block, in constant memory
        streamer = stream.load_sampler(dits["transformer"], model.streaming, size, device)
        return lambda path, prompt, seed: stream.write_video(path, prompt, size[0], seed, streamer)

    inference.load(list(dits.values()), spec.latent_shape(*size), device)
    sampler = model.family.Sampler(spec, *dits.values())
    if model.timesteps:
        sampler = distill.FewStepSampler(lambda sigma: dits[spec.component_at(sigma)], model.timesteps, sampler)

    def write(path: Path, prompt: data.Prompt[Any], seed: int) -> None:
        generator = rng.generator(seed, "sample", 0)
        latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, generator, cfg.steps, cfg.guidance)
        data.write_video(path, sampler.decode(latents), spec.fps)

    return write


def variants(flags: Config, runs: Runs) -> dict[str, tuple[Config, Runs]]:
    """The flags and runs for each checkpoint and strength to compare, by its heading on the page."""
    steps, strengths, loras = {"": runs}, {"": flags}, lora_strengths(flags, runs)
    if not loras and flags.compare_strengths:
        raise UserError("--compare-strengths needs a LoRA. Pass --lora, or a --run that trained one.")
    if not loras and listed(flags.strength) != (1,):
        console.warn("--strength has no effect, since there is no LoRA.")
    if flags.checkpoints:
        folders = comparison.saved_steps(runs["run"], flags.checkpoints)
        steps = {f"step {step}": {"run": replace(runs["run"], folder=folder)} for step, folder in folders.items()}
    if flags.compare_strengths:
        _, *others = (strength for _, strength in loras)
        strengths = {f"strength {x:g}": replace(flags, strength=(x, *others)) for x in flags.compare_strengths}
    return {", ".join(filter(None, (a, b))): (strengths[b], steps[a]) for a, b in product(steps, strengths)}


def main(flags: Config) -> None:
    flags.check()
    columns, seeds = variants(flags, read_runs(flags)), list(dict.fromkeys(listed(flags.seed)))
    outputs = comparison.Outputs(flags.output, listed(flags.prompt), seeds, list(columns))
    if best_device().type == "cuda" and flags.memory_gb:
        devices.cap(best_device(), flags.memory_gb)
    loaded: dict[str, Transformer] = {}
    write: Any = None
    for column, (own, own_runs) in columns.items():
        conditioners = run_code.load_conditioners(main_run(own_runs), flags.code)
        inputs = {name: shape for module in conditioners for name, shape in module.columns.items()}
        extra, model = run_code.parse_extra(flags.extra, inputs), prepare(own, own_runs)
        if model.streaming and conditioners:
            raise UserError("generate.py cannot stream a causal model that has a Conditioner. Sample it in its recipe.")
        if not loaded:
            prompts, size = encode(model, flags)
        if not comparison.swap_adapters(loaded, model.dits):
            if loaded:
                console.say(f"Loading the transformer again: {column} differs in more than LoRA matrices.")
                del loaded, write
                gc.collect()
            if len(columns) > 1:
                comparison.keep_adapters_on_device(model.dits.values())
            loaded, write = model.dits, load(model, size)
        for (index, prompt), seed in product(enumerate(prompts), seeds):
            prompt = replace(prompt, extra=extra)
            for module in conditioners:
                prompt = module.condition(prompt)
            write(outputs.path(index, seed, column), prompt, seed)
            outputs.add(index, seed, column)
            console.say(f"Wrote {outputs.path(index, seed, column)}")
    if outputs.count > 1:
        console.say(f"Compare the {outputs.count} videos in {outputs.page}")


if __name__ == "__main__":
    launch(main, Config)
