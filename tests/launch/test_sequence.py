"""`SequenceGroup` by itself, against attention in one process, in float64."""

import itertools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.distributed.world import World
from tests.launch.harness import forking


def attention(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def two_layers(sequence, weight, video, text):
    """A loss whose gradient passes through every collective. With `text`, it is joint attention."""
    length, x = video.shape[1], sequence.split(video, 1)
    for layer in weight:
        if text is None:
            x = x + sequence.attend(attention, *(x @ w for w in layer), length=length)
        else:
            own, shared = sequence.attend(
                attention, *(x @ w for w in layer), length=length, replicated=[text @ w for w in layer]
            )
            x, text = x + own, text + shared
    return sequence.gather(x, 1, length).sin().mean()


def unsplit(weight, video, text):
    x = video if text is None else torch.cat([video, text], 1)
    for layer in weight:
        x = x + attention(*(x @ w for w in layer))
    return x[:, : video.shape[1]].sin().mean()


def check(rank, size, heads, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
    world = World.connect(torch.device("cpu"), size)
    exchanges, exchange = [], dist.all_to_all_single
    dist.all_to_all_single = lambda *args, **kwargs: exchanges.append(exchange(*args, **kwargs))
    torch.manual_seed(0)
    for count, tokens, joint in itertools.product(heads, (1, 2 * size, 2 * size + 1), (False, True)):
        weight = (torch.randn(2, 3, 4, 4, dtype=torch.float64) / 2).requires_grad_()
        video, text = (torch.randn(2, n, count, 4, dtype=torch.float64) for n in (tokens, 3))
        exchanges.clear()
        ours = two_layers(world.sequence, weight, video, text if joint else None)
        assert len(exchanges) == 4  # a layer has one for q, k and v together, and one back
        wanted = unsplit(weight, video, text if joint else None)
        [grad] = torch.autograd.grad(ours, weight)
        dist.all_reduce(grad)
        torch.testing.assert_close(ours, wanted)
        torch.testing.assert_close(grad / size, torch.autograd.grad(wanted, weight)[0])
    world.barrier("done")


@pytest.mark.parametrize(("size", "heads"), [(2, (1, 2, 3)), pytest.param(8, (12,), marks=pytest.mark.exhaustive)])
def test_any_number_of_tokens_and_heads(tmp_path, size, heads):
    ranks = [forking().Process(target=check, args=(rank, size, heads, tmp_path / "store")) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * size


@pytest.mark.parametrize("joint", [False, True])
def test_a_group_of_one_changes_nothing(joint):
    weight, video, text = torch.randn(2, 3, 4, 4), torch.randn(1, 5, 2, 4), torch.randn(1, 3, 2, 4) if joint else None
    torch.testing.assert_close(two_layers(SequenceGroup(), weight, video, text), unsplit(weight, video, text))
