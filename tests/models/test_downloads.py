"""What is downloaded from the Hub and when, against a stand-in on loopback."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from recipes import wan_lora
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelFiles
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.run import cli
from reeltune.common.weights import hub
from tests.models import hub_server
from tests.models.foreign_files import as_scaled_fp8, original_checkpoint

VAE, TRANSFORMER = (f"{name}/diffusion_pytorch_model.safetensors" for name in ("vae", "transformer"))
TEXT = "text_encoder/model.safetensors"


@pytest.fixture
def server(tiny_wan, tmp_path, monkeypatch):
    with hub_server.serving(tmp_path, monkeypatch) as server:
        server.publish(tiny_wan)
        yield server


def train(clips, tmp_path, flags, output="run"):
    usual = "--height 32 --width 32 --frames 5 --rank 2 --eval-every 0 --sample-every 0"
    paths = f"--data {clips} --output {tmp_path / output} --cache {tmp_path / 'cache'}"
    wan_lora.main(cli.parse(wan_lora.Config, f"{usual} {paths} {flags}".split()))


def test_with_single_files_only_configs_and_the_tokenizer_come(server, tiny_wan, clips, tmp_path):
    save_file(original_checkpoint(load_file(tiny_wan / TRANSFORMER), KEY_MAP), tmp_path / "wan.safetensors")
    save_file(as_scaled_fp8(load_file(tiny_wan / TEXT)), tmp_path / "umt5.safetensors")
    files = f"--model {tmp_path}/wan.safetensors --text-encoder {tmp_path}/umt5.safetensors --vae {tiny_wan / VAE}"
    train(clips, tmp_path, f"--base-model someone/t2v {files} --steps 1")
    assert (tmp_path / "run/lora/comfyui.safetensors").is_file()
    assert "tokenizer/tokenizer.json" in server.downloaded
    assert all(name.endswith(".json") for name in server.downloaded)


def test_the_bytes_needed_stand_against_the_free_disk(server, tiny_wan, monkeypatch, capsys):
    monkeypatch.setattr(hub, "_size", "{} bytes".format)
    sizes = {name: (tiny_wan / name).stat().st_size for name in (VAE, TRANSFORMER, TEXT, "tokenizer/tokenizer.json")}
    spec = wan.read_spec("someone/t2v")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sizes[VAE] - 1))
    assert re.search(f"up to {sum(sizes.values())} bytes.*may not fit", hub.download_summary(spec))
    own_vae = wan.read_spec("someone/t2v", files=ModelFiles(vae=tiny_wan / VAE))
    assert f"up to {sum(sizes.values()) - sizes[VAE]} bytes" in hub.download_summary(own_vae)
    with pytest.raises(UserError, match=f"vae .* takes {sizes[VAE]} bytes, .* has {sizes[VAE] - 1} bytes .*HF_HOME"):
        hub.fetch(spec, "vae")
    assert VAE not in server.downloaded

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    for component in ("vae", "transformer", "text_encoder", "tokenizer"):
        hub.fetch(spec, component)
    assert f"takes {sizes[VAE]} bytes" in capsys.readouterr().out
    assert hub.download_summary(spec) is None

    server.publish(tiny_wan)  # the same files need no room under a new commit
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert (hub.fetch(wan.read_spec("someone/t2v"), "vae") / "diffusion_pytorch_model.safetensors").is_file()


def test_the_cache_outlives_a_commit_that_leaves_the_encoders_alone(server, tiny_wan, clips, tmp_path, capsys):
    def encoded(output):
        train(clips, tmp_path, "--model someone/t2v --steps 0", output)
        return tuple(map(int, re.search(r"to encode: (\d+) of 4 clips and (\d+) of", capsys.readouterr().out).groups()))

    assert encoded("first") == (4, 5)
    model = shutil.copytree(tiny_wan, tmp_path / "model")
    (model / "README.md").write_text("A new card.")
    server.publish(model)
    assert encoded("second") == (0, 0)
    save_file({name: 1.01 * tensor for name, tensor in load_file(model / VAE).items()}, model / VAE)
    server.publish(model)
    assert encoded("third") == (4, 0)


@pytest.mark.parametrize("listed", [True, False])
def test_an_offline_machine_is_told_what_to_download(server, tmp_path, monkeypatch, listed):
    commit = wan.read_spec("someone/t2v").folder.name
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if not listed:  # as an older huggingface_hub leaves its cache
        shutil.rmtree(tmp_path / "hub/models--someone--t2v/trees")
        shutil.copytree(tmp_path / "hub", tmp_path / "old", symlinks=True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "old"))
    with pytest.raises(UserError, match="`hf download someone/other --revision v2`"):
        wan.read_spec("someone/other@v2")
    encoder = wan.Encoder(wan.read_spec("someone/t2v"))
    command = re.escape(f'`hf download someone/t2v --revision {commit} --include "vae/*"`')
    with pytest.raises(UserError, match=command), encoder.video(torch.device("cpu")):
        pass


def test_a_gated_model_names_the_licence_and_the_token(server):
    spec = wan.read_spec("someone/t2v")
    server.gated = True
    for attempt in (lambda: wan.read_spec("someone/gated"), lambda: hub.fetch(spec, "vae")):
        with pytest.raises(UserError, match=r"is gated\. Accept its licence .* HF_TOKEN"):
            attempt()
