"""Windows in teacher forcing, schedules of fewer passes, and the streams of the long stage."""

import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from recipes import causal_forcing
from reeltune.common.causal import forcing, long, rollout
from reeltune.common.causal.config import StreamingConfig
from reeltune.common.causal.kv_cache import CacheIndex, KVCache, Window
from reeltune.common.causal.rollout import Rollout, Schedule
from reeltune.common.causal.shots import Blocks
from reeltune.common.causal.stream import CausalSampler
from reeltune.common.errors import UserError
from reeltune.common.models.wan.encoder import Vae
from reeltune.common.run import cli
from tests import tiny
from tests.causal import helpers, scenes
from tests.causal.helpers import clip, distance, gradients
from tests.launch import compare, faults

TWO_PASSES = Schedule((1.0, 0.6), first_sigmas=(1.0, 0.9, 0.7), noisy_cache=True)


def cached_with_gradients(dit, noisy, sigma, conditioning, context, context_sigma, window):
    """The oracle of a teacher-forced pass: block by block on a cache, which here stays in the graph."""
    stream, velocities = Rollout(dit, conditioning, KVCache(CacheIndex(window))), []
    for span in conditioning.spans:
        velocities.append(Rollout.velocity.__wrapped__(stream, noisy[:, :, span], sigma))
        Rollout.velocity.__wrapped__(stream, context[:, :, span], context_sigma)
        stream.commit(context[:, :, span], noisy_cache=True)
    return torch.cat(velocities, 2)


@settings(max_examples=2)
@given(
    st.lists(st.integers(1, 2), min_size=4, max_size=6),
    st.sampled_from([Window(2), Window(5), Window(5, 1), Window(6, 3), Window(5, 2, fixed_sink=True)]),
    st.sampled_from([0.0, 0.6]),
    st.booleans(),
)
@example([2] * 5, Window(6, 2), 0.0, False)
@example([1, 2, 2, 2, 2], Window(6, 2), 0.6, True)
def test_teacher_forcing_under_a_window_equals_the_cache_in_values_and_gradients(
    three_heads, sizes, window, level, i2v
):
    dit, conditioning = helpers.load(three_heads), helpers.conditioning(sizes, given=i2v)
    noisy, clean, weights = (clip(conditioning, key) for key in ("noisy", "clean", "weights"))
    ours = forcing.teacher_forced(
        dit, noisy, torch.full((2,), 0.8), conditioning, clean, window, torch.full((2,), level)
    )
    theirs = cached_with_gradients(dit, noisy, 0.8, conditioning, clean, level, window)
    assert distance(ours, theirs) < 1e-5
    assert distance(gradients(dit, (ours * weights).sum()), gradients(dit, (theirs * weights).sum())) < 1e-5


@torch.no_grad()
def test_diffusion_forcing_takes_the_window_too(dit):
    conditioning, window = helpers.conditioning((2,) * 5), Window(6, 2)
    noisy, sigma = clip(conditioning, "noisy"), torch.full((2,), 0.8)
    theirs = cached_with_gradients(dit, noisy, 0.8, conditioning, noisy, 0.8, window)
    assert distance(forcing.diffusion_forced(dit, noisy, sigma, conditioning, window), theirs) < 1e-5
    assert distance(forcing.diffusion_forced(dit, noisy, sigma, conditioning), theirs) > 1e-3


def test_a_two_pass_stream_makes_two_passes_a_block_and_is_what_training_rolls_out(dit, monkeypatch):
    conditioning, window = helpers.conditioning((2,) * 5), Window(6, 2)
    noises = [clip(conditioning, f"noise {step}") for step in range(3)]
    by_block = (iter([noise[:, :, span] for noise in noises]) for span in conditioning.spans)
    monkeypatch.setattr("reeltune.common.causal.stream._noises", lambda *_: next(by_block))
    streaming = StreamingConfig(Blocks(2), window, 5.0, "", **vars(TWO_PASSES))
    levels, hook = [], dit.register_forward_pre_hook(lambda _, args: levels.append(args[1][0, 0].item()))
    streamed = CausalSampler(dit.spec, dit, streaming, graphs=True)(conditioning, {}, noises[0].shape, None)
    hook.remove()
    assert levels == pytest.approx([1.0, 0.9, 0.7, *[1.0, 0.6] * 4])

    whole = rollout.generate(dit, conditioning, window, TWO_PASSES, noises, exits=(3, 2))
    assert distance(whole.sample, streamed) < 1e-5
    early = rollout.generate(dit, conditioning, window, TWO_PASSES, noises, exits=(2, 1))
    assert torch.equal(early.clean, whole.clean), "an early exit must not change the cache"
    last = torch.tensor([0.7, *[0.6] * 4]).expand(2, -1)
    first_step = forcing.teacher_forced(dit, noises[0], torch.ones(2), conditioning, whole.context, window, last)
    assert distance(early.sample[:, :, 2:], (noises[0] - first_step)[:, :, 2:]) < 1e-5


@torch.no_grad()
def test_without_a_sink_the_oldest_kept_block_is_not_taken_for_the_first(dit):
    conditioning, window = helpers.conditioning((2,) * 3), Window(4, fixed_sink=True)
    noises, old = [clip(conditioning, f"noise {step}") for step in range(2)], clip(conditioning, "past")[:, :, :4]

    def continued(schedule, times):
        return rollout.generate(dit, conditioning, window, schedule, noises, (2, 2), rollout.Past(old, old, times))

    from_zero = continued(replace(TWO_PASSES, first_sigmas=()), (0, 2, 4))
    assert distance(continued(TWO_PASSES, (10, 12, 14)).clean, from_zero.clean) < 1e-5


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Its keys and values depend on no other block, so a cache that is computed again equals the original."""
    return tiny.wan_folder(tmp_path_factory.mktemp("one_layer") / "wan", num_layers=1)


def train(output, model, flags, steps):
    prompts = model.parent / "prompts.txt"
    prompts.write_text("a red square\nblue\na green ball moving up\n")
    words = f"""--model {model} --data {prompts} --output {output} --height 32 --width 32 --rank 4 --steps {steps}
    --sample-every 0 --eval-every 0 --block-frames 1 --frames 9 --timesteps 1000 600 {flags}"""
    causal_forcing.main(cli.parse(causal_forcing.Config, words.split()))
    return output


@pytest.mark.parametrize(
    "flags",
    [
        "--window 4 --noisy-cache --first-timesteps 1000 900 700",
        pytest.param("--window 5 --fixed-sink --shot-sink --shot-gap 2", marks=pytest.mark.exhaustive),
        pytest.param("--window 4 --fixed-sink --recache", marks=pytest.mark.exhaustive),
    ],
)
def test_the_chunks_of_the_long_stage_join_to_one_unbroken_stream(one_layer, tmp_path, monkeypatch, flags):
    faults.without_probe(monkeypatch)
    chunks, generate = [], rollout.generate

    def noting(dit, conditioning, window, schedule, noises, _, past):
        noises = [helpers.noise(*noises[0].shape, key=f"{len(chunks)} {step}") for step in range(3)]
        exits = len(schedule.of(0)), len(schedule.sigmas)
        new = generate(dit, conditioning, window, schedule, noises, exits, past)
        count = new.clean.shape[2]
        text = [conditioning.text[:, prompt] for prompt in conditioning.prompts[-count:]]
        cuts = [block in conditioning.cuts for block in range(len(conditioning.sizes))][-count:]
        chunks.append(((dit, window, schedule, exits), new.clean, torch.stack(noises)[:, :, :, -count:], text, cuts))
        return new

    monkeypatch.setattr(rollout, "generate", noting)
    overlaps, roll_out = [], causal_forcing.Long.roll_out
    monkeypatch.setattr(causal_forcing.Long, "roll_out", lambda *a: overlaps.append(a[1].overlap) or roll_out(*a))
    run = train(tmp_path, one_layer, f"--stage long --stream-frames 41 --generator-every 7 --batch-size 2 {flags}", 6)
    assert [line["stream_blocks"] for line in compare.metrics(run)] == [3, 5, 7, 9, 11, 3]

    (dit, window, schedule, exits), *_ = chunks[0]
    _, clean, noises, text, cuts = zip(*chunks[:5], strict=True)
    text = [torch.nn.functional.pad(one, (0, 0, 0, 12 - one.shape[1])) for some in text for one in some]
    cuts = frozenset(block for block, cut in enumerate(cut for some in cuts for cut in some) if cut)
    assert len(cuts) == 1 and not torch.equal(text[0], text[-1])
    conditioning = replace(helpers.conditioning((1,) * 11), text=torch.stack(text, 1), prompts=range(11), cuts=cuts)
    with torch.no_grad():
        whole = generate(dit, conditioning, window, schedule, torch.cat(noises, 3), exits).clean
        assert distance(torch.cat(clean, 2), whole) < 1e-5
        vae = Vae(dit.spec, torch.device("cpu"))
        assert distance(overlaps[1], vae.encode_pixels(vae.decode_latents(whole[:, :, :3])[:, :, -1:])) < 1e-4


def test_the_long_stage_resumes_exactly_in_mid_stream(one_layer, tmp_path, monkeypatch):
    flags = "--stage long --stream-frames 25 --generator-every 2 --grad-accum 2 --lr 1e-2"
    train(tmp_path / "parts", one_layer, flags, 2)
    parts = train(tmp_path / "parts", one_layer, flags, 4)
    faults.without_probe(monkeypatch)
    compare.assert_identical(parts, train(tmp_path / "whole", one_layer, flags, 4))
    assert [line["stream_blocks"] for line in compare.metrics(parts)] == [3, 5, 7, 3]
    train(parts, one_layer, f"{flags} --window 7 --recache", 5)
    assert compare.metrics(parts)[-1]["stream_blocks"] == 3, "the kept blocks do not fill a wider window"


@given(st.integers(2, 8), st.integers(1, 100), st.integers(1, 12))
def test_a_stream_is_long_enough_and_the_student_learns_on_each_of_its_chunks(clip_blocks, more, every):
    chunks = long.count_chunks((3,) * clip_blocks, clip_blocks + more, every)
    assert 1 + chunks * (clip_blocks - 1) >= clip_blocks + more
    assert {(step - 1) % chunks for step in range(every, every * chunks + 1, every)} == set(range(chunks))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stage long --stream-frames 9", "--stream-frames"),
        ("--shot-gap 2", "--fixed-sink"),
        ("--noisy-cache --recache", "--noisy-cache"),
        ("--first-timesteps 500", "--first-timesteps"),
    ],
)
def test_mistakes_name_their_flag(one_layer, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", one_layer, flags, 1)
    assert not (tmp_path / "run").exists()


def stage(output, flags):
    words = f"--output {output} --sample-every 0 --eval-every 0 --solver-steps 2 --lr 1e-2 {flags}"
    causal_forcing.main(cli.parse(causal_forcing.Config, words.split()))
    return [line["loss"] for line in compare.metrics(output)]


def test_the_teacher_trains_under_its_window_unless_its_run_began_without(one_layer, tmp_path, monkeypatch):
    faults.without_probe(monkeypatch)
    data = tiny.clip_folder(tmp_path / "clips", count=1)
    flags = f"--model {one_layer} --data {data} --height 32 --width 32 --frames 9 --block-frames 1 --window 2"
    whole = stage(tmp_path / "whole", f"{flags} --full-context --steps 3")
    assert stage(tmp_path / "windowed", f"{flags} --steps 1")[0] != whole[0]
    stage(tmp_path / "old", f"{flags} --full-context --steps 1")
    saved = yaml.safe_load((tmp_path / "old/config.yaml").read_text())
    del saved["full_context"]
    (tmp_path / "old/config.yaml").write_text(yaml.safe_dump(saved))
    stage(tmp_path / "old", f"{flags} --steps 2")
    assert stage(tmp_path / "old", f"{flags} --steps 3") == whole


@pytest.mark.exhaustive
def test_a_stage_on_an_older_run_ignores_the_window_that_it_inherits(one_layer, tmp_path, monkeypatch, capsys):
    def make_older(run):
        saved = yaml.safe_load((run / "config.yaml").read_text())
        del saved["full_context"]
        (run / "config.yaml").write_text(yaml.safe_dump(saved))

    def has_full_context(flags):
        words = f"--stage consistency --init {tmp_path}/teacher {flags}".split()
        return causal_forcing.resolve_config(cli.parse(causal_forcing.Config, words))[0].full_context

    faults.without_probe(monkeypatch)
    data = tiny.clip_folder(tmp_path / "clips", count=1)
    flags = f"--model {one_layer} --data {data} --height 32 --width 32 --frames 9 --block-frames 1 --window 2"
    stage(tmp_path / "teacher", f"{flags} --steps 1")
    stage(tmp_path / "few", f"--stage consistency --init {tmp_path}/teacher --full-context --steps 1")
    assert capsys.readouterr().out.count("Training ignores --window") == 1
    make_older(tmp_path / "few")
    assert has_full_context(f"--output {tmp_path}/few") and not has_full_context(f"--output {tmp_path}/new")
    make_older(tmp_path / "teacher")
    assert has_full_context(f"--output {tmp_path}/new")
    assert not has_full_context(f"--output {tmp_path}/new --no-full-context")


def test_a_stream_from_a_start_image_takes_the_caption_of_that_images_shot(one_layer, tmp_path, monkeypatch):
    faults.without_probe(monkeypatch)
    pairs, batch_of = set(), long.Streams._batch

    def noting(self, batch, prompts):
        own = batch.block_conditioning.text[0, 0]
        first = self._clips.embed(prompts[0][0])
        pairs.add((prompts[0][0], torch.equal(own[: len(first)], first)))
        return batch_of(self, batch, prompts)

    monkeypatch.setattr(long.Streams, "_batch", noting)
    monkeypatch.setattr(causal_forcing, "stream_chunks", lambda *_: 1)
    scenes.write(tmp_path / "scenes", "one", [(name, scenes.blotches(9, 32, len(name))) for name in ("red", "blue")])
    size = "--height 32 --width 32 --frames 9 --block-frames 1"
    stage(tmp_path / "run", f"--model {one_layer} --data {tmp_path}/scenes {size} --start-image --stage long --steps 2")
    assert pairs == {("red", True), ("blue", True)}


@pytest.mark.parametrize("full", ["--full", pytest.param("", marks=pytest.mark.exhaustive)])
def test_a_moved_chain_resumes_and_another_start_is_refused(one_layer, tmp_path, monkeypatch, full):
    faults.without_probe(monkeypatch)
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(one_layer, old / "wan")
    tiny.clip_folder(old / "clips", count=1)
    size = "--height 32 --width 32 --frames 9 --block-frames 1"
    stage(old / "teacher", f"--model {old}/wan --data {old}/clips {size} --steps 1 {full}")
    stage(old / "few", f"--init {old}/teacher --stage consistency --no-full --steps 1 --noisy-cache")
    dmd = "--stage dmd --generator-every 1"
    whole = stage(tmp_path / "whole", f"--init {old}/few {dmd} --steps 3")
    stage(old / "student", f"--init {old}/few {dmd} --steps 1")
    old.rename(new)
    stage(new / "student", f"--config {new}/student/config.yaml --steps 2")
    assert stage(new / "student", f"--init {new}/few {dmd} --steps 3") == whole
    stage(new / "few", f"--init {new}/teacher --stage consistency --no-full --steps 2 --noisy-cache")
    with pytest.raises(UserError, match="another run: its start's LoRA"):
        stage(new / "student", f"--init {new}/few {dmd} --steps 4")


@pytest.mark.gpu
def test_in_bf16_a_windowed_pass_is_as_exact_as_one_without_a_window(three_heads):
    exact, rounded = (helpers.load(three_heads, "cuda", dtype) for dtype in (torch.float32, torch.bfloat16))
    conditioning = helpers.conditioning((2,) * 6, area=(8, 12)).to(torch.device("cuda"))
    noisy, clean = (clip(conditioning, key, (8, 12)).cuda() for key in ("noisy", "clean"))

    def errors(window):
        inputs = noisy, noisy.new_full((2,), 0.8), conditioning, clean, window
        ours, true = (forcing.teacher_forced(dit, *inputs) for dit in (rounded, exact))
        grads = gradients(rounded, ours.square().mean()), gradients(exact, true.square().mean())
        return distance(ours, true), distance(*grads)

    assert all(ours <= 2 * limit for ours, limit in zip(errors(Window(6, 2)), errors(None), strict=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["--stage dmd --generator-every 1", "--data {clips} --start-image --stage long"])
def test_verify_works_on_prompts_and_on_scenes(one_layer, tmp_path, flags, capsys):
    flags = flags.format(clips=tiny.clip_folder(tmp_path / "clips", count=2))
    data = "" if "--data" in flags else f"--data {tmp_path}/clips/clip0.txt"
    size = "--height 32 --width 32 --frames 9 --block-frames 1 --stream-frames 25"
    assert len(stage(tmp_path / "run", f"--model {one_layer} {size} {data} {flags} --steps 3 --verify")) == 3
    assert "stock" in capsys.readouterr().out
