"""What helps a sparse LoRA to learn: tiles that are always kept, and imitation of the dense model."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

from recipes import generate, wan_lora
from reeltune.common.attention.sparse import Sparse
from reeltune.common.data import Batch
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.run import cli
from tests import tiny
from tests.causal.helpers import distance, masked_attention, noise
from tests.launch import compare, faults


@pytest.mark.parametrize("kept", [1, 4])
def test_a_tile_keeps_itself_then_its_neighbours_in_time_then_the_best_of_the_rest(kept):
    grid = 13, 5, 4  # 4 x 2 x 1 tiles
    q, k, v = noise(3, 1, 13 * 5 * 4, 1, 8)
    tile = torch.tensor([2 * (t // 4) + h // 4 for t, h, _ in itertools.product(*map(range, grid))])
    mean_q, mean_k = (torch.stack([x[0, tile == n, 0].mean(0) for n in range(8)]) for x in (q, k))
    chosen = torch.zeros(8, 8, dtype=torch.bool)
    for own, scores in enumerate((mean_q @ mean_k.T).tolist()):
        ranked = sorted(range(8), key=lambda n: (n == own, abs(n - own) == 2, scores[n]), reverse=True)
        chosen[own, ranked[:kept]] = True
    ours, plain = (Sparse(1 - kept / 8, on)(q, k, v, torch.zeros_like(q), grid=grid) for on in (True, False))
    assert distance(ours, masked_attention(q, k, v, chosen[tile][:, tile])) < 1e-5 < distance(ours, plain)


def test_imitation_regresses_the_sparse_lora_on_stock_diffusers(wan_folders):
    folder = wan_folders("t2v")
    dit = wan.build(wan.read_spec(str(folder)), wan_lora.Config(sparsity=0.5, rank=2)).load_weights("cpu")
    with torch.no_grad():
        for name, parameter in dit.named_parameters():
            if "lora_B" in name:
                parameter.copy_(0.1 * noise(*parameter.shape, key=name))
    text, sigma = noise(1, 512, tiny.TEXT_WIDTH), torch.tensor([0.7])
    batch = Batch(noise(1, tiny.CHANNELS, 5, 4, 10), {"text": text}, ("clip",), (0, 1), 0)
    noisy = 0.3 * batch.latents + 0.7 * batch.normal("noise")
    dense = WanTransformer3DModel.from_pretrained(folder / "transformer")(noisy, 1000 * sigma, text).sample
    expected = F.mse_loss(dit(noisy, sigma, batch.conditioning), dense).item()
    assert wan_lora.imitation_loss(dit, batch, sigma).value.item() == pytest.approx(expected, rel=1e-3)
    assert expected > 1e-4


def test_a_run_imitates_first_and_is_sampled_with_its_neighbours(wan_folders, tmp_path, monkeypatch):
    faults.without_probe(monkeypatch)
    flags = f"""--model {wan_folders("t2v")} --data {tiny.clip_folder(tmp_path / "clips", count=1)} --height 32
    --width 32 --frames 9 --steps 2 --sample-every 0 --eval-every 0 --output {tmp_path}/run --imitate-steps 1"""
    with pytest.raises(UserError, match="Add --sparsity"):
        wan_lora.main(cli.parse(wan_lora.Config, flags.split()))
    wan_lora.main(cli.parse(wan_lora.Config, f"{flags} --sparsity 0.5 --sparse-neighbours".split()))
    imitating, learning = (line["loss"] for line in compare.metrics(tmp_path / "run"))
    assert imitating < 1e-9 and learning > 0.1  # of one tile, sparse attention is dense
    _, _, dits, _ = generate.build_all(generate.Config(prompt="", run=tmp_path / "run"))
    assert dits["transformer"].sparse_neighbours
