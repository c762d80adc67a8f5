"""Which frames and prompts a block gets. The encoder's latents are every fourth frame's grey level."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.causal.batches import prepare_multishot
from reeltune.common.causal.shots import SceneCutter, ShotConfig, allocate_blocks
from reeltune.common.distributed.world import SequenceGroup, World
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.wan.vae_stream import encoder_halo
from tests.causal import scenes
from tests.data import helpers
from tests.data.helpers import CPU, embed, grey

CUT = "The scene transitions. "


def prepare(tmp_path, encoder=None, world=None, halo=0, prompts_only=False, window=None, columns=(), **flags):
    usual = {"data": (str(tmp_path / "data"),), "cache": tmp_path / "cache", "output": tmp_path / "run"}
    cfg = ShotConfig(**usual | {"frames": 29, "block_frames": 2} | flags)
    encoder, world = encoder or helpers.Encoder(), world or World.single(CPU)
    return prepare_multishot(cfg, encoder, world, halo=halo, prompts_only=prompts_only, window=window, columns=columns)


def levels(batch, sample=0):
    return batch.latents[sample, 0, :, 0, 0].tolist()


def assert_captions(conditioning, captions, sample=0):
    assert len(conditioning.prompts) == len(captions)
    for prompt, caption in zip(conditioning.prompts, captions, strict=True):
        text, wanted = conditioning.text[sample, prompt], embed(caption)
        assert torch.equal(text[: len(wanted)], wanted) and not text[len(wanted) :].any(), caption


def two_shots(tmp_path):
    scenes.write(tmp_path / "data", "scene", [("A", grey(0, 15, step=1)), ("B b", grey(100, 17, step=1))])


def test_a_block_never_spans_two_shots_and_the_first_after_a_cut_has_the_prefix(tmp_path):
    two_shots(tmp_path)
    (batch,) = prepare(tmp_path).at(1)
    assert levels(batch) == [0, 4, 8, 12, 103, 107, 111, 115]  # frames 13 and 14 of the first shot are dropped
    assert_captions(batch.block_conditioning, ["A", "A", f"{CUT}B b", "B b"])
    assert batch.mask.tolist() == [[1] * 8]


def test_rows_of_a_dataset_with_embedded_shots_give_the_same_batch(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    two_shots(tmp_path)
    shots = [{"bytes": (tmp_path / f"data/video/scene/{n}.mp4").read_bytes(), "path": None} for n in (9, 10)]
    pyarrow.parquet.write_table(pa.table({"videos": [shots], "captions": [["A", "B b"]]}), tmp_path / "rows.parquet")
    folder, rows = prepare(tmp_path), prepare(tmp_path, data=(str(tmp_path / "rows.parquet"),))
    (theirs,), (ours,) = folder.at(1), rows.at(1)
    assert torch.equal(ours.latents, theirs.latents) and torch.equal(
        ours.block_conditioning.text, theirs.block_conditioning.text
    )
    assert rows.fingerprint == folder.fingerprint


def test_a_limit_on_a_shots_blocks_skips_a_second_and_cuts(tmp_path):
    helpers.clip(tmp_path / "data", "plain.mp4", "A", frames=50, step=1)
    (batch,) = prepare(tmp_path, max_blocks_per_shot=2).at(1)
    assert levels(batch) == [0, 4, 8, 12, 32, 36, 40, 44]
    assert_captions(batch.block_conditioning, ["A", "A", f"{CUT}A", "A"])


@pytest.mark.parametrize("start_image", [False, True])
def test_short_clips_are_padded_and_every_real_frame_of_a_step_weighs_the_same(tmp_path, start_image):
    for name, frames in (("long", 29), ("short", 14), ("still", 4)):
        helpers.clip(tmp_path / "data", f"{name}.mp4", name, frames=frames, step=1)
    batches = list(prepare(tmp_path, grad_accum=2, start_image=start_image).at(1))
    short = next(batch for batch in batches if batch.names[0].endswith("short.mp4"))
    assert levels(short) == [0, 4, 8, 12, 12, 12, 12, 12] and short.mask.tolist() == [
        [not start_image, 1, 1, 1, 0, 0, 0, 0]
    ]
    assert (short.block_conditioning.first_frame is not None) == start_image
    assert_captions(short.block_conditioning, ["short"] * 4)
    real = [*range(4 * start_image, 29, 4), *range(4 * start_image, 13, 4)]
    assert sum(batch.mean(batch.latents) for batch in batches) / 2 == pytest.approx(np.mean(real))

    report = helpers.report(tmp_path)
    assert "padded from 2 to 4" in report["short.mp4"]["reason"] and report["still.mp4"]["status"] == "rejected"
    prepare(tmp_path, min_blocks=3)
    assert "--min-blocks" in helpers.report(tmp_path)["short.mp4"]["reason"]


def test_an_independent_first_frame_is_a_block_of_its_own(tmp_path):
    scenes.write(tmp_path / "data", "scene", [("A", grey(0, 3, step=1)), ("B", grey(100, 17, step=1))])
    (batch,) = prepare(tmp_path, frames=17, independent_first_frame=True).at(1)
    assert batch.block_conditioning.sizes == (1, 2, 2) and levels(batch) == [0, 103, 107, 111, 115]
    assert_captions(batch.block_conditioning, ["A", f"{CUT}B", "B"])


def test_cached_windows_lie_back_to_back_and_are_encoded_once(tmp_path):
    helpers.clip(tmp_path / "data", "plain.mp4", "A", frames=70, step=1)
    encoder = helpers.Encoder()
    assert {levels(batch)[0] for batch in prepare(tmp_path, encoder, grad_accum=2).at(1)} == {0, 29}
    prepare(tmp_path, encoder)
    assert len(encoder.clips) == 2 and encoder.loaded == 0


def test_on_the_fly_each_visit_starts_anywhere_that_fills_the_clip(tmp_path):
    helpers.clip(tmp_path / "data", "plain.mp4", "A", frames=32, step=1)
    clips = prepare(tmp_path, encode_on_the_fly=True)
    visits = [levels(batch) for step in range(1, 25) for batch in clips.at(step)]
    assert {tuple(clip) for clip in visits} == {tuple(range(start, start + 29, 4)) for start in range(4)}
    assert [levels(batch) for batch in clips.at(3)] == [visits[2]]


def test_each_rank_encodes_its_own_part_and_a_halo(tmp_path, tiny_wan):
    spec, frames, parts, read = wan.read_spec(str(tiny_wan)), 4 * 47 - 3, [], []
    scenes.write(tmp_path / "data", "scene", [(c, scenes.blotches(n, 16, n)) for c, n in (("a", 89), ("b", 96))])
    flags = {
        "frames": frames,
        "height": 16,
        "width": 16,
        "block_frames": 1,
        "halo": encoder_halo(spec),
        "sample_every": 0,
    }
    (whole,) = prepare(tmp_path, wan.Encoder(spec), **flags).at(1)

    class Alone(SequenceGroup):
        def gather(self, x, dim, length):
            parts.append(x)
            return whole.latents[0]

    for rank in range(2):
        world = replace(World.single(CPU), sequence=Alone(2, rank))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "dp_size", 1)
            clips = prepare(tmp_path, wan.Encoder(spec), world, encode_on_the_fly=True, **flags)
            read.append(len(clips._micro_batch(0).to_encode[0][1]["video"]))
            list(clips.at(1))
    assert read == [4 * 24 - 3, 4 * (23 + encoder_halo(spec)) + 1] and max(read) < frames
    torch.testing.assert_close(torch.cat(parts, 1)[:, :47], whole.latents[0], rtol=0, atol=1e-6)


def test_precomputed_latents_are_joined_by_scene_and_a_wrong_size_is_named(tmp_path):
    (folder := tmp_path / "data").mkdir()
    shapes = {"a": (3, 3, 4, 4), "b": (3, 9, 4, 4), "odd": (3, 8, 2, 4)}
    for level, (name, shape) in enumerate(shapes.items()):
        np.save(folder / f"{name}.npy", np.full(shape, level, np.float32))
    (folder / "metadata.csv").write_text("latents,caption,scene_id\na.npy,A,1\nodd.npy,C,2\nb.npy,B,1\n")
    (batch,) = prepare(tmp_path).at(1)
    assert levels(batch) == [0, 0, 1, 1, 1, 1, 1, 1]
    assert_captions(batch.block_conditioning, ["A", f"{CUT}B", "B", "B"])
    assert "[3, 8, 2, 4]" in helpers.report(tmp_path)["odd.npy"]["reason"]


def test_a_held_out_scene_is_held_out_whole(tmp_path):
    for n in range(2):
        scenes.write(tmp_path / "data", f"s{n}", [("A", grey(n, 45, step=2)), ("B", grey(100 + n, 24, step=2))])
    clips = prepare(tmp_path, holdout=1, grad_accum=4)
    trained = {level % 2 for batch in clips.at(1) for level in levels(batch)}
    evaluated = {level % 2 for batch, _ in clips.at_fixed_noise() for level in levels(batch)}
    assert clips.eval_name == "val_loss" and len(trained) == len(evaluated) == 1 and trained != evaluated
    assert sum(file["held_out"] for file in json.loads((tmp_path / "run/data_report.json").read_text())["files"]) == 2


def test_scenes_of_two_splits_are_not_joined_for_sharing_an_id(tmp_path):
    for split, first in (("train", 0), ("test", 100)):
        helpers.clip(tmp_path / "data", f"{first}.mp4", None, first, frames=13, step=1)
        (tmp_path / f"data/{split}.csv").write_text(f"video,caption,scene_id\n{first}.mp4,{split},0\n")
    clips = prepare(tmp_path, data=(str(tmp_path / "data/train.csv"),), val_data=str(tmp_path / "data/test.csv"))
    assert [max(levels(batch)) for batch in clips.at(1)] == [12]
    assert [min(levels(batch)) for batch, _ in clips.at_fixed_noise([0.5])] == [100]


def test_prompts_for_samples_come_as_scenes_or_with_images(tmp_path):
    from PIL import Image

    two_shots(tmp_path)
    prompts = scenes.write(tmp_path / "prompts", "one", [("X", None), ("Y", None), ("Z", None)])
    (prompts / "caption/one/shot_durations.txt").write_text("1, 2 1")
    (prompt,) = prepare(tmp_path, prompts=prompts, sample_frames=34).prompts
    assert prompt.latent_shape[1] == 10 and prompt.conditioning.cuts == {1, 3} and prompt.caption == "X\nY\nZ"
    assert_captions(prompt.conditioning, ["X", f"{CUT}Y", "Y", f"{CUT}Z", "Z"])

    for folder in ("prompts", "images"):
        (tmp_path / "i2v" / folder).mkdir(parents=True)
    (tmp_path / "i2v/prompts/p.txt").write_text("X\n\nY\n")
    (tmp_path / "i2v/prompts/q.txt").write_text("Z")
    Image.fromarray(grey(77, 1)[0].copy()).save(tmp_path / "i2v/images/p.png")
    own, borrowed = prepare(tmp_path, prompts=tmp_path / "i2v", start_image=True).prompts
    assert_captions(own.conditioning, ["X"] * 4 + [f"{CUT}Y"] + ["Y"] * 3)  # twice the training length
    assert own.conditioning.first_frame.unique().tolist() == [77] and not borrowed.conditioning.first_frame.any()
    with pytest.raises(UserError, match="--start-image"):
        prepare(tmp_path, prompts=tmp_path / "i2v")


def test_memory_is_planned_for_one_window_of_a_sample(tmp_path):
    two_shots(tmp_path)
    assert prepare(tmp_path, sample_frames=400, dry_run=True).sample_shape == (3, 8, 4, 4)
    assert prepare(tmp_path, sample_frames=400, dry_run=True, window=20).sample_shape == (3, 20, 4, 4)
    assert prepare(tmp_path, sample_every=0, dry_run=True).sample_shape is None


def test_prompts_alone_encode_no_clips(tmp_path):
    two_shots(tmp_path)
    encoder = helpers.Encoder()
    (batch,) = prepare(tmp_path, encoder, prompts_only=True).at(1)
    assert_captions(batch.block_conditioning, ["A", "A", f"{CUT}B b", "B b"])
    assert encoder.loads == ["text"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"frames": 25}, "Use 21 or 29"),
        ({"block_frames": 0}, "--block-frames"),
        ({"min_blocks": 5}, "--min-blocks"),
        ({"buckets": True}, "--buckets"),
        ({"frames": 125, "block_frames": 16}, "No clip of --data is usable.*fills 0 blocks"),
    ],
)
def test_mistakes_name_their_flag(tmp_path, flags, message):
    two_shots(tmp_path)
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, **flags)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 5), st.integers(0, 3), st.floats(0, 0.999))
def test_segments_stay_inside_their_shots_in_order(lengths, blocks, max_blocks, draw):
    cutter = SceneCutter(lengths, [5] + [8] * (blocks - 1), max_blocks, 3)
    windows, drawn = cutter.windows(), cutter.random_window(draw)
    assert sum(segment.blocks for segment in drawn) >= sum(segment.blocks for segment in windows[0])
    for segments in ([segment for window in windows for segment in window], drawn):
        frames = [(segment.shot, segment.start + n) for segment in segments for n in range(segment.frames)]
        assert frames == sorted(set(frames)) and all(frame < lengths[shot] for shot, frame in frames)
        assert all(segment.blocks <= (max_blocks or blocks) for segment in segments)
    for segments in (*windows, drawn):
        assert sum(segment.frames for segment in segments) == sum(
            cutter.block_lengths[: sum(segment.blocks for segment in segments)]
        )


def test_shots_share_the_blocks():
    assert allocate_blocks([None] * 3, 7) == [3, 2, 2] and allocate_blocks([None] * 3, 2) == [1, 1, 0]
    assert (
        allocate_blocks([2, 9, 1], 7) == [2, 5, 0]
        and allocate_blocks([1, 1], 7) == [1, 6]
        and allocate_blocks([1, None, None], 7) == [1, 3, 3]
    )


def test_a_window_has_the_extra_columns_of_the_shot_where_it_begins(tmp_path):
    for name, first in (("a", 0), ("b", 100)):
        helpers.clip(tmp_path / "data", f"{name}.mp4", None, first, frames=29, step=1)
    index = tmp_path / "data/metadata.csv"
    index.write_text("video,caption,scene_id,reward\na.mp4,A,1,0.5\nb.mp4,B,1,2\n")
    (tmp_path / "prompts.csv").write_text("caption,reward\nown,7\nborrowed,\n")
    clips = prepare(tmp_path, columns=("reward",), batch_size=2, prompts=tmp_path / "prompts.csv")
    (batch,) = clips.at(1)
    assert {levels(batch, n)[0]: batch.extra["reward"][n].item() for n in range(2)} == {0: 0.5, 100: 2}
    evaluated = {levels(batch)[0]: batch.extra["reward"].item() for batch, _ in clips.at_fixed_noise()}
    assert evaluated == {0: 0.5, 100: 2}
    own, borrowed = (prompt.extra["reward"].tolist() for prompt in clips.prompts)
    assert own == [7.0] and borrowed in ([0.5], [2.0])

    (batch,) = prepare(tmp_path, columns=("reward",), batch_size=16, encode_on_the_fly=True).at(1)
    assert batch.extra["reward"].tolist() == [0.5 if levels(batch, n)[0] < 100 else 2 for n in range(16)]
    index.write_text(index.read_text().replace("B,1,2", "B,1,3"))
    assert prepare(tmp_path, columns=("reward",)).fingerprint != clips.fingerprint


def test_a_scene_that_cannot_be_encoded_is_rejected_with_all_its_shots(tmp_path):
    class Faulty(helpers.Encoder):
        def encode(self, media):
            return {"latents": super().encode(media)["latents"].log()}  # the first scene has a black frame

    two_shots(tmp_path)
    scenes.write(tmp_path / "data", "whole", [("C", grey(50, 29))])
    clips = prepare(tmp_path, Faulty(), start_image=True)
    files = json.loads((tmp_path / "run/data_report.json").read_text())["files"]
    assert [file["status"] for file in files] == ["rejected", "rejected", "kept"]
    assert len(clips) == 1 and [prompt.caption for prompt in clips.prompts] == ["C"]
