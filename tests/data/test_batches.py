"""A step's samples and draws depend on the seed and the step alone."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.data.batch import Batch, _splitmix64
from reeltune.common.data.loader import BucketBatchSampler
from reeltune.common.distributed.world import SequenceGroup, World
from tests.data.helpers import CPU, Encoder, clip, embed, prepare


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("batches")
    for number in range(5):
        clip(root / "data", f"{number}.mp4", None, 40 * number, frames=9 if number % 2 else 5)
    rows = [f'{n}.mp4,{"word " * (n + 1)},"[{n}, 0.5]"' for n in range(5)]
    (root / "data/metadata.csv").write_text("\n".join(["video,caption,action", *rows]))
    prepare(root, root / "data")
    return root


class Offline(World):
    """A rank that works out for itself what the first rank would send."""

    size = property(lambda self: 1, lambda self, size: self.__dict__.update(ranks=size))
    dp_size = property(lambda self: self.ranks // self.sequence.size)

    def on_first_rank(self, phase, work):
        return work()


def ranks(root, size, sp_size=1, **flags):
    worlds = [Offline(CPU, rank, size, SequenceGroup(sp_size, rank % sp_size)) for rank in range(size)]
    return [
        prepare(root, root / "data", world=world, caption_dropout=0.3, columns=("action",), **flags) for world in worlds
    ]


def by_slot(batches):
    slots = {}
    for b in batches:
        texts = [text[:n] for text, n in zip(b.conditioning["text"], b.conditioning["text_lengths"], strict=True)]
        parts = zip(b.latents, texts, b.extra["action"], b.uniform("u"), b.normal("n"), strict=True)
        slots |= dict(enumerate(parts, b.first_slot))
    return slots


@pytest.mark.parametrize(("size", "sp_size", "batch_size", "accum"), [(1, 1, 1, 4), (2, 1, 1, 2), (4, 2, 2, 1)])
def test_every_layout_draws_the_same_global_batch(root, size, sp_size, batch_size, accum):
    [alone] = ranks(root, 1, batch_size=4)
    spread = ranks(root, size, sp_size, batch_size=batch_size, grad_accum=accum)
    for step in (1, 2, 3, 900, 2):
        got = by_slot(b for clips in spread for b in clips.at(step))
        torch.testing.assert_close(got, by_slot(alone.at(step)), rtol=0, atol=0)


@pytest.mark.parametrize("size", [2, 5])
def test_the_fixed_noise_mean_is_the_same_on_every_layout(root, size):
    def losses(clips):
        return [(float(s), float((b.latents * s + b.normal("n")).square().mean())) for b, s in clips.at_fixed_noise()]

    alone, spread = losses(*ranks(root, 1)), [losses(clips) for clips in ranks(root, size, batch_size=3)]
    assert len({tuple(sigma for sigma, _ in rank) for rank in spread}) == 1
    assert np.mean(spread, (0, 1)) == pytest.approx(np.mean(alone, 0), rel=1e-12)


def test_text_is_padded_with_zeros_and_dropped_at_the_rate_asked_for(root):
    [b] = ranks(root, 1, batch_size=2000)[0].at(1)
    lengths = b.conditioning["text_lengths"]
    assert (lengths == 1).float().mean() == pytest.approx(0.3, abs=0.03)
    for name, text, length in list(zip(b.names, b.conditioning["text"], lengths, strict=True))[:50]:
        assert torch.equal(text[:length], embed("" if length == 1 else "word " * (int(name[-5]) + 1)))
        assert not text[length:].any()


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(1, 9), st.integers(0, 99))
def test_the_batch_sampler_fills_batches_from_one_bucket_and_is_fair(sizes, global_batch, seed):
    sampler = BucketBatchSampler([100 * n + np.arange(size) for n, size in enumerate(sizes)], global_batch, seed)
    first_epoch = sum(-(-size // global_batch) for size in sizes)
    steps = [sampler.at(step) for step in range(1, 2 * sum(sizes) + 1)]
    assert all(len(step) == global_batch and len({n // 100 for n in step}) == 1 for step in steps)
    assert len({n for step in steps[:first_epoch] for n in step}) == sum(sizes)
    assert set(Counter(n for step in steps for n in step).values()) == {2 * global_batch}


def test_the_order_depends_on_the_seed_and_the_epoch():
    orders = [BucketBatchSampler([np.arange(20)], 20, seed).at(step) for seed in (0, 1) for step in (1, 2)]
    assert len(set(map(tuple, orders))) == 4


def test_the_bits_are_splitmix64s():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # for the seed 1234567
    assert [x % 2**64 for x in _splitmix64(1234567, 0, 3).tolist()] == published


def drawn(key=(0, 1), device="cpu"):
    return Batch(torch.zeros(4, 2, 25, 32, 32, device=device), {}, ("",) * 4, key, 0)


def test_noise_is_standard_normal_and_independent():
    noise = torch.cat([drawn().normal("a"), drawn().normal("b"), drawn((0, 2)).normal("a"), drawn((1, 1)).normal("a")])
    values = noise.flatten().double().sort().values
    assert (torch.special.ndtr(values) - torch.linspace(0, 1, len(values))).abs().max() < 1.7 / len(values) ** 0.5
    rows = noise.flatten(1)
    assert (torch.corrcoef(torch.cat([rows, rows.roll(1, 1)])) - torch.eye(32)).abs().max() < 0.02


@pytest.mark.gpu
def test_a_gpu_gets_the_same_batches_and_draws(root):
    class OnDevice(Encoder):
        def encode(self, media):
            return {name: tensor.cuda() for name, tensor in super().encode(media).items()}

    on_gpu = prepare(
        root, root / "data", OnDevice(), World.single("cuda:0"), batch_size=4, cache=root / "gpu", columns=("action",)
    )
    [b] = on_gpu.at(1)
    assert (b.latents.is_cuda, b.conditioning["text"].is_cuda, b.conditioning["text_lengths"].is_cuda) == (1, 1, 0)
    assert b.extra["action"].is_cuda
    expected = by_slot(prepare(root, root / "data", batch_size=4, columns=("action",)).at(1))
    torch.testing.assert_close(by_slot([b]), expected, check_device=False, atol=1e-5, rtol=1e-5)
