import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks import causal_attention
from tests.causal.helpers import distance, noise


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_gets_the_same_problem_and_its_own_kind_of_mask(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    entries, as_ours = causal_attention.contenders(noise(4, 1, 2 * 3 * 150, 1, 16), 3, "default")
    outputs = {name: attend(*qkv) for name, (attend, qkv, _) in entries.items()}
    assert distance(outputs["ours"], as_ours(outputs["flex"])) < 1e-5
    assert distance(outputs["as_trained"], outputs["ours"][:, :-150]) < 1e-5

    mask = entries["flex"][0].keywords["block_mask"]
    stock = create_block_mask(mask.mask_mod, None, None, *mask.shape[2:], device="cpu")
    assert mask.full_kv_num_blocks.sum() > 0
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices", "full_q_indices"):
        assert torch.equal(getattr(mask, name), getattr(stock, name)), name
