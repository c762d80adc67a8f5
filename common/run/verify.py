"""--verify: check on the user's own weights, clip and GPU that we compute what stock diffusers does."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig
from torch import Tensor

from reeltune.common import console, data, rng
from reeltune.common.data.batch import collate
from reeltune.common.data.rows import errors_about
from reeltune.common.errors import UserError, out_of_memory
from reeltune.common.models import lora
from reeltune.common.models.blockwise import Comparison, Difference, median_error, relative_error
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Tensors
from reeltune.common.models.stock import Stock
from reeltune.common.models.transformer import Transformer
from reeltune.common.weights import export
from reeltune.common.weights.tensor_files import Stored
from reeltune.common.weights.weight_files import Weights

_RANK, _ALPHA = 8, 12
"""Of the LoRA that both models get. A run's own starts at zero, where half of its gradients and its export vanish."""
_TEXT_LIMIT, _LATENT_LIMIT, _EXPORT_LIMIT = 0.2, 0.05, 0.01
"""Relative errors. The text encoders run in 16 bits, where the padding changes their rounding."""
_COARSE = 0.5
"""An error above this is worth a warning even if rounding explains it. An unrelated result has 1 or more."""

_REPORT = "report this message to reeltune's maintainers"
_CACHE = f"Try an empty --cache folder. If that does not help, {_REPORT}"


def verify(
    cfg: ModelConfig, clips: data.Loader, models: Sequence[Transformer], device: torch.device, dtype: torch.dtype
) -> None:
    """Compare the first batch's first sample, and print a line of errors. `models` have no weights, and get none."""
    if models[0].stock_class is None:
        console.warn(f"--verify checks nothing: {models[0].spec.family} has no `stock_class` to be compared with.")
        return
    console.say("Verifying against stock diffusers...")
    try:
        _verify(cfg, clips, models, device, dtype)
    except torch.OutOfMemoryError as error:
        raise out_of_memory(
            error, ["pass --no-verify: stock diffusers ran out of memory, and training may not"]
        ) from None


def _verify(
    cfg: ModelConfig, clips: data.Loader, models: Sequence[Transformer], device: torch.device, dtype: torch.dtype
) -> None:
    assert models[0].stock_class is not None
    started, (sample, caption, text, clip) = time.perf_counter(), clips.first_sample()
    stock, errors = models[0].stock_class(models[0]), {}
    with torch.no_grad():
        if expected := stock.text(caption, device):
            error = _largest(median_error, text, expected)
            errors["text"] = _check(Difference(f"the text of {caption[:50]!r}", error, _TEXT_LIMIT), _CACHE)
        if sample.cache_key:
            with errors_about(sample.name):
                media = sample.job.decode(stock.spec.fps)
            errors |= _check_latents(stock.latents(media, device), clip, sample.name)

    inputs, unconverted = stock.inputs(collate([text | clip])), 0
    for model in models:
        comparison = _comparison(model, cfg, device, dtype)
        unconverted += comparison.unconverted
        found = {"export": _check_export(comparison.ours, stock)} | _check_transformer(comparison, inputs)
        errors |= {name: max(error, errors.get(name, 0)) for name, error in found.items()}
    if device.type == "cuda":
        torch.cuda.empty_cache()

    names = ("text", "latents", "worst block", "output", "LoRA gradient", "export")
    parts = [f"{name} {errors[name]:.1e}" if name in errors else f"{name} not compared" for name in names]
    tokens, seconds = models[0].count_tokens(inputs[0].shape), time.perf_counter() - started
    note = f" diffusers cannot read the names of {unconverted} weights, so both took ours." if unconverted else ""
    console.say(f"Verified on {tokens:,} tokens of {sample.name} in {seconds:.0f} s: {', '.join(parts)}.{note}")


def _comparison(model: Transformer, cfg: ModelConfig, device: torch.device, dtype: torch.dtype) -> Comparison:
    """A new, dense copy of the model on its base weights, with a random LoRA, ready to be compared with stock."""
    build = partial(type(model).meta_model, model.spec, model.component, model.attention_backend)
    plain = build()
    files, known = plain.files(), {name for name, _ in (*plain.named_parameters(), *plain.named_buffers())}
    kept = {n: Stored(s, "", partial(files.__getitem__, n)) for n, s in files.shapes.items() if n in known}
    weights = Weights(kept, {})  # without sparse attention's gates, which stock lacks
    ours = lora.make_trainable(build(lambda: weights).eval(), ModelConfig(rank=_RANK, alpha=_ALPHA))
    ours.check_files()
    for name, parameter in ours.named_parameters():
        if "lora_B" in name:
            ours.set_initial_value(name, torch.randn(parameter.shape, generator=rng.generator(name)).mul(0.02).clone)
    ours.configure(device, dtype, base_precision=cfg.base_precision, master_weights=cfg.full)
    assert ours.stock_class is not None
    config = LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules=list(ours.lora_targets))
    return Comparison(ours, ours.stock_class(ours), config, device)


def _check_latents(candidates: Iterator[Tensors], cached: Tensors, name: str) -> dict[str, float]:
    """The cached latents must match one of the ways in which the stock VAE encodes: whole, or in tiles."""
    errors = []
    with closing(candidates):  # type: ignore[type-var]
        for expected in candidates:
            frames = min(x["latents"].shape[1] for x in (cached, expected))
            ours, theirs = ({n: x[:, :frames] if x.ndim == 4 else x for n, x in d.items()} for d in (cached, expected))
            errors.append(_largest(relative_error, ours, theirs))
            if errors[-1] <= _LATENT_LIMIT:
                break
    if not errors:
        return {}
    return {"latents": _check(Difference(f"the latents of {name}", min(errors), _LATENT_LIMIT), _CACHE)}


def _check_transformer(comparison: Comparison, inputs: tuple[Tensor, Tensor, Tensors]) -> dict[str, float]:
    ours = comparison.ours
    path = ours.spec.transformers[ours.component]
    if name := comparison.misread_weight():
        finding = f"{name} in {path} is read differently by our key map and by stock diffusers"
        raise _mismatch(finding, f"Pass the model's diffusers folder as --model, and {_REPORT}")
    output = comparison.run(*inputs)
    if name := comparison.not_finite_in_stock:
        finding = f"{name} of {path} gives NaN or infinity in stock diffusers too"
        raise _mismatch(finding, "The file is probably damaged: download it again")

    ways = ["--attention sdpa"] if ours.attention_backend != "sdpa" else []
    ways += ["--base-precision bf16"] if ours.base_precision != "bf16" else []
    ways += ["--precision fp32"] if ours.compute_dtype != torch.float32 else []
    advice = f"Try {', then '.join([*ways, 'another version of torch and Triton'])}, and {_REPORT}"

    def check(differences: Sequence[Difference], describe: Callable[[str], str]) -> float:
        return max(_check(d._replace(where=f"{describe(d.where)} of {ours.component}"), advice) for d in differences)

    errors = {
        "worst block": check(comparison.blocks, "the output of {}".format),
        "output": check([output], str),
        "LoRA gradient": check(comparison.gradients, "the LoRA gradient in {}".format),
    }
    where, error, _ = max(*comparison.blocks, *comparison.gradients, key=lambda d: d.error)
    if error > _COARSE:
        finer = "--precision fp32" if ours.base_precision == "bf16" else "a wider --base-precision"
        console.warn(
            f"--verify: {where} of {ours.component} is so sensitive to rounding that its error of {error:.2g} could "
            f"hide a fault. If training goes badly, try {finer}."
        )
    return errors


def _check_export(ours: Transformer, stock: Stock) -> float:
    """Export the LoRA, read it with diffusers' loader, and compare what each layer's update does to a vector."""
    trained = {name: ours.initial_value(name)() for name, _ in ours.named_parameters() if "lora_" in name}
    expected = _updates({name.replace(".default.", "."): value for name, value in trained.items()})
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        export.write(ours, trained, Path(folder))
        for file in stock.lora_files:
            read = stock.read_lora(export.lora_folder(Path(folder), ours.spec, ours.component) / file)
            found = _updates({name.removeprefix("transformer."): value for name, value in read.items()})
            for layer in expected | {layer: update for layer, update in found.items() if update.any()}:
                both = layer in found and layer in expected
                error = relative_error(found[layer], _ALPHA / _RANK * expected[layer]) if both else math.inf
                difference = Difference(f"{layer} in the exported {file}", error, _EXPORT_LIMIT)
                errors.append(_check(difference, f"Other programs would misread the LoRA. Please {_REPORT}"))
    return max(errors)


def _updates(matrices: Tensors) -> Tensors:
    """By layer, B A times a fixed vector."""
    downs = {name.removesuffix(".lora_A.weight"): x.float() for name, x in matrices.items() if ".lora_A." in name}
    ups = {layer: matrices[f"{layer}.lora_B.weight"].float() for layer in downs}
    return {layer: ups[layer] @ (down @ torch.arange(down.shape[1]).cos()) for layer, down in downs.items()}


def _largest(error: Callable[[Tensor, Tensor], float], ours: Tensors, theirs: Tensors) -> float:
    """The largest error among the tensors that both have."""
    pairs = [(ours[name], theirs[name]) for name in ours if name in theirs]
    return torch.tensor([error(a, b) if a.shape == b.shape else math.inf for a, b in pairs]).max().item()


def _mismatch(finding: str, advice: str) -> UserError:
    return UserError(f"--verify: {finding}. {advice}. --no-verify trains without this check.")


def _check(difference: Difference, advice: str) -> float:
    where, error, limit = difference
    if not error <= limit:
        finding = (
            f"stock diffusers disagrees about {where}: the error is {error:.2g}, and rounding explains {limit:.2g}"
        )
        raise _mismatch(finding, advice)
    return error
