"""A run refuses a machine that it cannot use, before it downloads or encodes anything."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import full_size
from reeltune.common import data
from reeltune.common.errors import UserError
from reeltune.common.memory import devices, preflight
from reeltune.common.memory.devices import GIB
from reeltune.common.models import wan
from reeltune.common.weights import hub as weights_hub
from tests.configs import hub


class Prepared(Exception):
    pass


@pytest.fixture
def start(train, tiny_wan, tmp_path, monkeypatch):
    """Starts a run of a 14B model from the Hub, of which only the configs are here, up to where it would download."""

    def prepare(*args, **kwargs):
        raise Prepared

    hub.use(tmp_path / "hub", monkeypatch)
    folder = full_size.write_configs("wan-14b", hub.snapshot(tmp_path / "hub", hub.WAN_14B))
    for name in ("tokenizer", "text_encoder"):
        shutil.copytree(tiny_wan / name, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(data, "prepare", prepare)
    return lambda more="": train(f"--model {hub.WAN_14B} --height 480 --width 832 {more}")


@pytest.mark.parametrize(
    ("gib", "more", "fits"),
    [
        (32, "", False),
        pytest.param(96, "", True, marks=pytest.mark.exhaustive),
        pytest.param(96, "--frames 81", False, marks=pytest.mark.exhaustive),
        pytest.param(96, "--frames 81 --buckets", True, marks=pytest.mark.exhaustive),
        pytest.param(96, "--full", False, marks=pytest.mark.exhaustive),
        pytest.param(32, "--base-precision fp8", True, marks=pytest.mark.exhaustive),
    ],
)
def test_on_a_cpu_the_model_must_fit_the_host(start, monkeypatch, gib, more, fits):
    monkeypatch.setattr(devices, "host_limit", lambda: gib * GIB)
    with pytest.raises(Prepared) if fits else pytest.raises(UserError, match=rf"host has {gib}\.0 GiB free.*use a GPU"):
        start(more)


def test_the_real_buckets_are_checked_once_they_are_known(train, monkeypatch):
    monkeypatch.setattr(devices, "host_limit", lambda: 200_000)
    with pytest.raises(UserError, match="On the CPU a step takes at least"):
        train("--buckets --batch-size 4")


def test_an_unusable_gpu_stops_a_run_but_not_a_dry_run(train, monkeypatch, tmp_path):
    monkeypatch.setattr(preflight, "DRIVER_FILES", (tmp_path,))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match="built without CUDA"):
        train()
    assert not (tmp_path / "run").exists()
    train("--dry-run")


def test_a_text_encoder_beyond_the_host_is_announced_before_its_download(tiny_wan, monkeypatch, capsys):
    encoder, cpu = wan.Encoder(wan.read_spec(str(tiny_wan))), torch.device("cpu")
    size = sum(x.nbytes for x in load_file(tiny_wan / "text_encoder" / "model.safetensors").values())
    monkeypatch.setattr(weights_hub, "load_tokenizer", Mock())
    monkeypatch.setattr(weights_hub, "fetch", Mock(side_effect=Prepared))
    for free in (size, size - 1):
        monkeypatch.setattr(devices, "host_free", Mock(return_value=free))
        with pytest.raises(Prepared), encoder.text(cpu):
            pass
        assert ("The text encoder takes" in capsys.readouterr().err) == (free < size)
