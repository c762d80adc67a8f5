"""Sampling several prompts, seeds, strengths and checkpoints with one loaded model, and the page that compares them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from reeltune.common import files
from reeltune.common.errors import UserError
from reeltune.common.models.transformer import Transformer
from reeltune.common.run.finished import Finished
from reeltune.common.run.folder import best_step

T = TypeVar("T")

_MAX_PLAYING = 24  # browsers stall when more videos play at once
_TEMPLATE = Path(__file__).with_name("comparison.html.jinja")


def listed(value: T | tuple[T, ...]) -> tuple[T, ...]:
    """The values of a flag that takes one or several."""
    return value if isinstance(value, tuple) else (value,)


def saved_steps(run: Finished, wanted: Sequence[str]) -> dict[int, Path]:
    """The folders of the steps that --checkpoints names, in ascending order."""
    saved = run.steps_with_weights()
    named = {str(step): [step] for step in saved} | {"all": list(saved)}
    if best := best_step(run.root):
        named["best"] = [best]
    for word in wanted:
        if not named.get(word):
            remain = ", ".join(name for name, steps in named.items() if steps) or "nothing"
            raise UserError(f"--checkpoints {word}: {run.root} has no such weights. It has: {remain}.")
    return {step: saved[step] for step in sorted({step for word in wanted for step in named[word]})}


def keep_adapters_on_device(dits: Iterable[Transformer]) -> None:
    """Before loading, mark the LoRA matrices as weights that change, which are never offloaded."""
    for dit in dits:
        for name in _adapter_shapes(dit):
            dit.get_parameter(name).requires_grad_(True)


@torch.no_grad()
def swap_adapters(loaded: Mapping[str, Transformer], wanted: Mapping[str, Transformer]) -> bool:
    """Give the loaded models the LoRA matrices of the unloaded `wanted` ones. False if more than that differs."""
    if loaded.keys() != wanted.keys() or not all(_same_base(loaded[name], wanted[name]) for name in loaded):
        return False
    for component, dit in wanted.items():
        for name in _adapter_shapes(dit):
            loaded[component].get_parameter(name).copy_(dit.initial_value(name)())
    return True


def _adapter_shapes(dit: Transformer) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in dit.named_parameters() if ".lora_" in name}


def _same_base(a: Transformer, b: Transformer) -> bool:
    """A LoRA file may also change biases, norms or whole layers, which are merged into the base as it loads."""
    adapters = _adapter_shapes(a)
    return (
        (a.spec.transformers, a.sparsity) == (b.spec.transformers, b.sparsity)
        and (adapters, a.initial_values.keys()) == (_adapter_shapes(b), b.initial_values.keys())
        and all(torch.equal(a.initial_value(n)(), b.initial_value(n)()) for n in a.initial_values if n not in adapters)
    )


class Outputs:
    """Where the videos go: one to --output itself, and several to a folder with the page `index.html`."""

    def __init__(self, output: Path, prompts: Sequence[str], seeds: Sequence[int], columns: Sequence[str]) -> None:
        """`columns` are the names of the compared weights, such as `step 250`; one without a name is `""`."""
        self.prompts, self.seeds, self.columns, self._output = prompts, seeds, columns, output
        self.count = len(prompts) * len(seeds) * len(columns)
        is_mp4 = output.suffix.lower() == ".mp4"
        self.folder = output.parent if self.count == 1 else output.with_suffix("") if is_mp4 else output
        self._made: dict[tuple[int, int, str], str] = {}
        if not self.count:
            raise UserError("--prompt and --seed each need at least one value.")
        if self.count == 1 and (not is_mp4 or output.is_dir()):
            raise UserError(f"--output {output} must name an .mp4 file.")
        above = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        if not (above.is_dir() and os.access(above, os.W_OK)):
            raise UserError(f"--output {output} cannot be written: {above} is no writable folder. Pick another.")
        if self.count > 1 and self.page.exists() and b"reeltune" not in self.page.read_bytes():
            raise UserError(f"{self.page} exists, and is no comparison page. Pick another --output.")

    @property
    def page(self) -> Path:
        """The comparison page."""
        return self.folder / "index.html"

    def path(self, prompt: int, seed: int, column: str) -> Path:
        """The video for the prompt at this index."""
        if self.count == 1:
            return self._output
        return self.folder / f"{'-'.join([f'prompt{prompt + 1}', f'seed{seed}', *_words(column)])}.mp4"

    def add(self, prompt: int, seed: int, column: str) -> None:
        """Put a finished video on the page, so that an interrupted comparison shows what it has."""
        if self.count == 1:
            return
        self._made[prompt, seed, column] = self.path(prompt, seed, column).name
        if len(self.columns) > 1:
            headings = list(self.columns)
            rows = [
                (text, f"seed {seed}", [self._made.get((index, seed, column)) for column in self.columns])
                for index, text in enumerate(self.prompts)
                for seed in self.seeds
            ]
        else:
            headings = [f"seed {seed}" for seed in self.seeds]
            rows = [
                (text, column, [self._made.get((index, seed, column)) for seed in self.seeds])
                for index, text in enumerate(self.prompts)
            ]
        files.write_html(self.page, _TEMPLATE, headings=headings, rows=rows, autoplay=self.count <= _MAX_PLAYING)


def _words(column: str) -> list[str]:
    """`step 250, strength 0.5` as the parts of a file name."""
    return [part.replace(" ", "") for part in column.split(",") if part]
