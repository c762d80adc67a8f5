"""Models that take turns on one device."""

import pytest
import torch
import torch.nn.functional as F

from reeltune.common import offload
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from tests.models.test_wan_forward import inputs
from tests.oracles import error, gradients, stir

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def experts(folder, device):
    spec = wan.read_spec(str(folder))
    return [stir(wan.build(spec, ModelConfig(rank=4), name).load_weights(device)) for name in spec.transformers]


def frozen(model):
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


@pytest.mark.parametrize("budget", [0, None])
@pytest.mark.parametrize("device", DEVICES)
def test_turns_change_no_result(wan_folders, device, budget):
    args, target = inputs("t2v", device)
    results = []
    for turns in (None, offload.Turns(torch.device(device))):
        first, second = models = experts(wan_folders("moe"), device)
        for model in models:
            model.activation_budget = budget
            if turns:
                turns.add(model)
        F.mse_loss(second(*args), target).backward()
        velocity = first(*args)
        with torch.no_grad():
            other = second(*args)  # sends the first away before its backward pass
        F.mse_loss(velocity, other).backward()
        results.append([gradients(model) for model in models])
    assert all(error(found, expected) < 1e-6 for found, expected in zip(*results, strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_called_model_is_present_and_nothing_is_copied_back(wan_folders, device):
    first, second = experts(wan_folders("moe"), device)
    turns, args = offload.Turns(torch.device(device)), inputs("t2v", device)[0]
    turns.add(first)
    turns.add(second)
    assert turns.absent_bytes() >= sum(parameter.nbytes for parameter in frozen(first))
    homes = [parameter.data_ptr() for parameter in frozen(first)]
    with torch.no_grad():
        expected = first(*args)
        assert turns.absent_bytes() == 0
        assert not {parameter.data_ptr() for parameter in frozen(first)} & set(homes)
        for parameter in frozen(first):
            parameter.fill_(torch.nan)  # on the visiting copy, which must be thrown away
        second(*args)
        assert [parameter.data_ptr() for parameter in frozen(first)] == homes
        assert all(p.device.type == (device if p.requires_grad else "cpu") for p in first.parameters())
        assert device == "cpu" or all(parameter.is_pinned() for parameter in frozen(first))
        assert torch.equal(first(*args), expected)
