"""Models in the Hub's cache, laid out as the published ones are, and downloads that went wrong."""

import hashlib
import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from recipes import convert_lora, wan_lora
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.run import Run, TrainConfig, cli
from reeltune.common.weights import hub
from reeltune.common.weights.weight_files import open_weights
from tests.models.foreign_files import original_checkpoint

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder in an offline Hub cache, where each file is a link to a blob named by its hash."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(folder, name, commit="a" * 40):
        repository = tmp_path / "hub" / f"models--someone--{name}"
        snapshot = repository / "snapshots" / commit
        for part in ("blobs", "refs"):
            (repository / part).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(snapshot.name)
        for file in filter(os.path.isfile, folder.rglob("*")):
            blob = shutil.copy(file, repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
            (link := snapshot / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        return snapshot

    return publish


def edit_json(path, drop=(), **changes):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in drop} | changes))


def edit_weights(path, prefix="", extra=None):
    save_file({prefix + k.removeprefix(prefix): v for k, v in load_file(path).items()} | (extra or {}), path)


def test_a_hub_model_in_the_published_layout_trains_as_a_folder_does(wan_folders, clips, publish, tmp_path):
    old = shutil.copytree(wan_folders("i2v"), tmp_path / "old")  # as diffusers 0.33 and transformers 4 wrote it
    edit_json(old / "model_index.json", ("transformer_2", "boundary_ratio", "expand_timesteps"))
    edit_json(old / "transformer/config.json", ("pos_embed_seq_len",))
    edit_json(old / "vae/config.json", ("scale_factor_spatial", "scale_factor_temporal", "is_residual", "patch_size"))
    edit_json(old / "image_encoder/config.json", architectures=["CLIPVisionModelWithProjection"])
    edit_weights(
        old / "image_encoder/model.safetensors", "vision_model.", {"visual_projection.weight": torch.ones(4, 8)}
    )
    edit_weights(old / WEIGHTS, extra={"blocks.0.attn2.norm_added_q.weight": torch.ones(16)})
    publish(old, "i2v")

    def train(model, output):
        flags = "--height 32 --width 32 --frames 5 --rank 2 --steps 1 --eval-every 0 --sample-every 0"
        paths = ["--model", str(model), "--data", str(clips), "--output", str(output)]
        wan_lora.main(cli.parse(wan_lora.Config, [*paths, *flags.split()]))
        return load_file(output / "lora/pytorch_lora_weights.safetensors")

    from_hub, from_folder = train("someone/i2v", tmp_path / "a"), train(wan_folders("i2v"), tmp_path / "b")
    torch.testing.assert_close(from_hub, from_folder, rtol=0, atol=0)


def test_a_resume_follows_a_hub_models_weights_and_not_its_commits(tiny_wan, clips, publish, tmp_path):
    def train(steps, model="someone/t2v"):
        flags = f"--height 32 --width 32 --frames 5 --rank 2 --steps {steps} --eval-every 0 --sample-every 0"
        paths = ["--model", model, "--data", str(clips), "--output", str(tmp_path / "run")]
        wan_lora.main(cli.parse(wan_lora.Config, [*paths, *flags.split()]))

    publish(model := shutil.copytree(tiny_wan, tmp_path / "model"), "t2v")
    train(1)
    edit_json(model / "transformer/config.json", _diffusers_version="1.0")
    publish(model, "t2v", "b" * 40)
    train(2)
    edit_weights(model / WEIGHTS, extra={"proj_out.bias": load_file(model / WEIGHTS)["proj_out.bias"] + 1})
    publish(model, "t2v", "c" * 40)
    with pytest.raises(UserError, match=f"have changed on the Hub .* someone/t2v@{'b' * 40}"):
        train(3)
    train(3, f"someone/t2v@{'b' * 40}")

    edit_json(tmp_path / "run/checkpoints/step-000003/checkpoint.json", drop=["hub"])  # as the first release wrote it
    train(4)
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 4


@pytest.mark.exhaustive
def test_a_run_with_two_revisions_of_one_model_resumes(tiny_wan, publish, tmp_path):
    publish(model := shutil.copytree(tiny_wan, tmp_path / "model"), "t2v")
    edit_weights(model / WEIGHTS, extra={"proj_out.bias": load_file(model / WEIGHTS)["proj_out.bias"] + 1})
    publish(model, "t2v", "b" * 40)
    older, newer = wan.read_spec(f"someone/t2v@{'a' * 40}"), wan.read_spec("someone/t2v")
    for steps in (1, 2):
        cfg = TrainConfig(output=tmp_path / "run", steps=steps, rank=2).for_model(older)
        with Run(cfg, older, recipe="test") as run:
            run.train("student", wan.build(older, cfg))
            run.frozen("teacher", wan.build(newer, cfg))
            done = list(run.steps())
    assert done == [2]


def test_umt5s_tokenizer_is_not_rebuilt_as_t5s(tiny_wan, tmp_path):
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<s>", "<unk>", "▁", "▁a", "▁ball")]
    written = Tokenizer(models.Unigram(pieces, unk_id=3))
    written.pre_tokenizer = pre_tokenizers.Metaspace()
    written.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    folder = shutil.copytree(tiny_wan, tmp_path / "model")
    written.save(str(folder / "tokenizer/tokenizer.json"))
    edit_json(folder / "tokenizer/tokenizer_config.json", tokenizer_class="T5Tokenizer", extra_ids=0)
    ours = hub.load_tokenizer(wan.read_spec(str(folder)))
    assert ours("a 球 ball").input_ids == written.encode("a 球 ball").ids == [5, 4, 3, 6, 1]


def test_a_pickle_in_the_hubs_cache(tiny_wan, publish, tmp_path):
    weights = load_file(tiny_wan / WEIGHTS)
    (tmp_path / "one").mkdir()
    torch.save({"generator": original_checkpoint(weights, KEY_MAP)}, tmp_path / "one/model.pt")
    spec = wan.read_spec(str(publish(tmp_path / "one", "one") / "model.pt"), str(tiny_wan))
    torch.testing.assert_close(dict(wan.build(spec, ModelConfig()).files()), weights)


def test_a_merge_keeps_a_hub_models_extra_layers(tiny_wan, publish, tmp_path):
    gates = {f"blocks.{n}.to_gate_compress.weight": torch.randn(32, 32) for n in (0, 1)}
    gates |= {f"blocks.{n}.to_gate_compress.bias": torch.randn(32) for n in (0, 1)}
    edit_weights(shutil.copytree(tiny_wan, tmp_path / "gated") / WEIGHTS, extra=gates)
    publish(tmp_path / "gated", "gated")
    save_file({"diffusion_model.blocks.0.self_attn.q.diff_b": torch.ones(32)}, tmp_path / "in")
    convert_lora.main(convert_lora.Config(tmp_path / "in", tmp_path / "merged", "merged", "someone/gated"))
    merged = open_weights(tmp_path / "merged/transformer", KEY_MAP)
    torch.testing.assert_close({name: merged[name] for name in gates}, gates)


def test_a_base_model_without_the_image_encoder_is_refused_at_once(wan_folders, publish):
    publish(wan_folders("t2v"), "t2v")
    with pytest.raises(UserError, match="someone/t2v has no image_encoder"):
        wan.Encoder(wan.read_spec(str(wan_folders("i2v") / "transformer"), "someone/t2v"))


@pytest.mark.parametrize(
    ("name", "message"),
    [("someone/typo", "the Hub did not supply"), ("someone/a--b", "the Hub did not supply"), ("here/x", "no here/")],
)
def test_a_name_that_is_no_model(publish, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(UserError, match=message):
        wan.read_spec(name)


def test_a_download_that_breaks_off(tiny_wan, publish, monkeypatch):
    def broken(*args, **options):
        raise RuntimeError("connection reset")

    publish(tiny_wan, "t2v")
    spec = wan.read_spec("someone/t2v")
    monkeypatch.setattr(hub, "snapshot_download", broken)
    with pytest.raises(UserError, match=r"vae of someone/t2v failed .connection reset.. Run again"):
        hub.fetch(spec, "vae")


DAMAGE = {
    "Cannot load .*git lfs pull": lambda folder: (folder / "text_encoder/model.safetensors").write_text(POINTER),
    "Cannot load": lambda folder: edit_json(folder / "text_encoder/config.json", d_ff=32),
    "Git LFS pointer": lambda folder: (folder / "tokenizer/tokenizer.json").write_text(POINTER),
    "no vocabulary": lambda folder: (folder / "tokenizer/tokenizer.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_partly_downloaded_text_encoder_is_refused(tiny_wan, tmp_path, message):
    DAMAGE[message](folder := shutil.copytree(tiny_wan, tmp_path / "model"))
    with pytest.raises(UserError, match=message), wan.Encoder(wan.read_spec(str(folder))).text(torch.device("cpu")):
        pass
