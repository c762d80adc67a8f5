"""The launch matrix: every recipe on every layout trains the same model as one process.

A recipe joins with one entry in RECIPES. `pytest tests/launch` runs the cases in its `quick` list, and
`pytest tests/launch -m ""` runs them all.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from tests import tiny, tiny_control, tiny_hunyuan
from tests.causal import scenes
from tests.launch.harness import CONFIGS, ROOT, SINGLE, Launch, Layout
from tests.ltx2 import models as ltx2

HERE = Path(__file__).parent
slow = partial(pytest.param, marks=pytest.mark.exhaustive)
GLOBAL_BATCH = 4
CLIPS = partial(tiny.clip_folder, count=3, size=48)

LAYOUTS = {
    "single_gpu": SINGLE,
    "ddp": Layout(CONFIGS / "ddp.yaml"),
    "ddp_4": Layout(CONFIGS / "ddp.yaml", 4),
    "fsdp2": Layout(CONFIGS / "fsdp2.yaml", 2, "FSDPModule", 2, 2),
    "hsdp": Layout(CONFIGS / "hsdp.yaml", 4, "FSDPModule", 2, 2),
    "fsdp1": Layout(CONFIGS / "fsdp1.yaml", 2, "FullyShardedDataParallel", 2, 2),
    "zero2": Layout(CONFIGS / "zero2.yaml", 2, "DeepSpeedEngine", 1, 2),
    "zero3": Layout(CONFIGS / "zero3.yaml", 2, "DeepSpeedEngine", 2, 2),
    "zero3_offload": Layout(CONFIGS / "zero3_offload.yaml", 2, "DeepSpeedEngine", 2, 2),
    "multi_node": Layout(CONFIGS / "multi_node.yaml", 2, "FSDPModule", 2, 2),
}


@dataclass(frozen=True)
class Recipe:
    script: Path
    model: Callable[[Path], Path]
    """Writes a tiny pipeline to the path that it is given. Recipes that pass the same object share the folder."""
    flags: str = ""
    """Added to, and overriding, FLAGS. `{model}` stands for the model's folder."""
    quick: tuple[tuple[str, int], ...] = ()
    """The (layout, sp size) cases of the default suite."""
    data: Callable[[Path], Path] = CLIPS
    """Three clips for a batch of four; 3 x 3 x 3 tokens, which no group of ranks divides."""
    sp_sizes: tuple[int, ...] = (1, 2)
    layouts: tuple[str, ...] = tuple(name for name in LAYOUTS if name != "single_gpu")


def experts_and_teacher(path, variant="moe"):
    """A teacher equal to the critic leaves a generator gradient so small that fp32 resolves it only to about 1e-5."""
    WAN(path, variant=variant)
    WAN(path / "teacher", variant=variant, seed=1)
    shutil.copytree(path / "vae", path / "teacher" / "vae", dirs_exist_ok=True)
    return path


def prompts_alone(path):
    path = path.with_suffix(".txt")
    path.write_text("a red square moving left\na ball\na green ball moving up\n")
    return path


# Clipping, weight decay, the schedule, the moving average and recomputation are all in play.
FLAGS = """--height 48 --width 48 --frames 9 --rank 4 --alpha 8 --steps 3 --lr 1e-3 --warmup-steps 1
--lr-schedule cosine --max-grad-norm 0.05 --ema-decay 0.5 --eval-every 2 --save-every 1 --keep-checkpoints 0
--sample-every 0 --memory-plan recompute --timeout 120"""

WAN = partial(tiny.wan_folder, num_attention_heads=3)  # two ranks do not divide the heads either
WAN_LORA = ROOT / "recipes" / "wan_lora.py"
HUNYUAN = partial(tiny_hunyuan.hunyuan_folder, num_attention_heads=3)
HUNYUAN_LORA = ROOT / "recipes" / "hunyuan_lora.py"
LTX2_LORA = ROOT / "recipes" / "ltx2_lora.py"
WAN22 = ROOT / "recipes" / "wan22_moe_low_high_noise.py"
SPARSE = "--height 80 --width 80 --sparsity 0.5"  # a grid of 3 x 5 x 5: four tiles, none of them whole
CONTROL_CLIPS = partial(tiny_control.control_clips, frames=9)
DMD = ROOT / "recipes" / "dmd_distill.py"
TURNS = "--generator-every 2 --steps 4 --eval-every 4"
CAUSAL = ROOT / "recipes" / "causal_forcing.py"
BLOCKS = "--frames 25 --block-frames 1"  # seven blocks, of which the scenes fill 7, 5 and 2: a rank has only padding
STREAMED = "--sample-every 3 --sample-frames 13 --window 3 --ema-start 3"
STUDENT = "--block-frames 1 --solver-steps 3 --timesteps 1000 700"
FEATURE_HEAD = ROOT / "recipes" / "examples" / "feature_head.py"
MUON_LAYOUTS = ("ddp", "ddp_4", "fsdp1")  # those that keep a LoRA whole

RECIPES = {
    "wan_lora": Recipe(
        WAN_LORA,
        WAN,
        "--sample-every 3",
        quick=(("fsdp2", 2), ("zero3_offload", 2)),
    ),
    "wan_full": Recipe(
        WAN_LORA,
        WAN,
        "--full",
        quick=(("hsdp", 2), ("fsdp1", 2), ("zero3", 1)),
    ),
    "hunyuan_lora": Recipe(HUNYUAN_LORA, HUNYUAN, "--sample-every 3", quick=(("zero3", 2),)),
    "hunyuan_full": Recipe(HUNYUAN_LORA, HUNYUAN, "--full"),
    "ltx2_lora": Recipe(  # one clip is silent, so some steps reach no audio layer
        LTX2_LORA, ltx2.pipeline_folder, "--start-image --sample-every 3", quick=(("fsdp2", 2),), data=ltx2.clip_folder
    ),
    "ltx2_audio_lora": Recipe(  # and here the silent clip reaches no trained weight
        LTX2_LORA, ltx2.pipeline_folder, "--lora-targets audio_attn1.to_v", data=ltx2.clip_folder, sp_sizes=(1,)
    ),
    "ltx2_full": Recipe(LTX2_LORA, ltx2.pipeline_folder, "--full", data=ltx2.clip_folder),
    "wan22_sparse_lora": Recipe(
        WAN22,
        partial(WAN, variant="moe"),
        f"{SPARSE} --sparsity-ramp 2 --steps 4 --switch-every 1 --sample-every 4",
        quick=(("fsdp2", 2),),
        data=partial(tiny.clip_folder, count=3, size=80),
    ),
    "wan22_control_full": Recipe(  # only some batches have a reference image, so only they reach ref_conv
        WAN22,
        tiny_control.control_pipeline,
        f"{SPARSE} --full --experts low --steps 4",
        data=CONTROL_CLIPS,
    ),
    "dmd_lora": Recipe(DMD, WAN, f"{TURNS} --sample-every 4", quick=(("zero3", 1),), data=prompts_alone),
    "dmd_full": Recipe(DMD, WAN, f"{TURNS} --full"),
    # Adam magnifies the rounding of a gradient below its eps. On some CPUs one such weight takes dmd_full-ddp-sp2 past
    # the limit. If this row fails too, the cause is something else.
    "dmd_full_large_eps": Recipe(DMD, WAN, f"{TURNS} --full --eps 1e-6"),
    "dmd_experts": Recipe(
        DMD,
        experts_and_teacher,
        "--teacher {model}/teacher --generator-every 1 --steps 6 --eval-every 0",
    ),
    "causal_teacher": Recipe(CAUSAL, WAN, f"{BLOCKS} {STREAMED}", quick=(("fsdp2", 2),), data=scenes.unequal),
    "causal_full_on_the_fly": Recipe(
        CAUSAL, WAN, f"{BLOCKS} --full --encode-on-the-fly --start-image", quick=(("ddp", 2),), data=scenes.unequal
    ),
    "causal_ode": Recipe(CAUSAL, WAN, f"{STUDENT} --stage ode --ode-clips 8", data=scenes.unequal),
    "causal_consistency": Recipe(CAUSAL, WAN, f"{STUDENT} --stage consistency --full", data=scenes.unequal),
    "causal_dmd": Recipe(
        CAUSAL,
        WAN,
        f"{STUDENT} --stage dmd --generator-every 1 --window 2",
        data=scenes.unequal,
    ),
    "causal_long": Recipe(
        CAUSAL,
        partial(experts_and_teacher, variant="t2v"),
        f"{STUDENT} --stage long --teacher {{model}}/teacher --generator-every 1 --window 3 --stream-frames 25 "
        "--noisy-cache",
        data=prompts_alone,
    ),
    "causal_windowed": Recipe(CAUSAL, WAN, f"{BLOCKS} --window 3", data=scenes.unequal),
    "wan_sparse_imitation": Recipe(
        WAN_LORA,
        WAN,
        f"{SPARSE} --sparse-neighbours --imitate-steps 2",
        data=partial(tiny.clip_folder, count=3, size=80),
    ),
    "two_adapters": Recipe(HERE / "two_roles.py", WAN, "--steps 4"),
    "two_models": Recipe(HERE / "two_roles.py", WAN, "--steps 4 --full"),
    "feature_head": Recipe(FEATURE_HEAD, WAN, quick=(("ddp", 2),), layouts=MUON_LAYOUTS),
    "feature_head_adamw": Recipe(FEATURE_HEAD, WAN, "--optimizer adamw", quick=(("fsdp2", 2),)),
    "plug_ins": Recipe(HERE / "plug_ins.py", WAN, quick=(("zero2", 2),)),
}


class Bench:
    """The models, clips and single-process references of a test session, each made once."""

    def __init__(self, root, gpu=False):
        self.root, self.gpu, self._made = root, gpu, {}
        rows = [{"caption": f"a {colour} square", "num_inference_steps": 2} for colour in ("red", "green", "blue")]
        (root / "prompts.json").write_text(json.dumps({"data": rows}))

    def argv(self, recipe, output, layout=SINGLE, sp=1, flags=""):
        return [
            *(recipe.script, "--model", self._cached(recipe.model), "--data", self._cached(recipe.data)),
            *("--prompts", self.root / "prompts.json", "--cache", self.root / "cache", "--output", output),
            *("--sp-size", sp, "--grad-accum", GLOBAL_BATCH * sp // layout.processes),
            *(word.format(model=self._cached(recipe.model)) for word in f"{FLAGS} {recipe.flags} {flags}".split()),
        ]

    def launch(self, recipe, output, layout=SINGLE, sp=1, flags="", **options):
        return Launch(layout, self.argv(recipe, output, layout, sp, flags), gpu=self.gpu, **options)

    def reference(self, recipe, flags=""):
        """The folder of the same run in one process."""
        if (recipe, flags) not in self._made:
            output = self.root / f"reference-{len(self._made)}"
            self.launch(recipe, output, flags=flags).succeed()
            self._made[recipe, flags] = output
        return self._made[recipe, flags]

    def _cached(self, make):
        if make not in self._made:
            self._made[make] = make(self.root / f"input-{len(self._made)}")
        return self._made[make]
