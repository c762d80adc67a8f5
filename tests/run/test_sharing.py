"""The model card, and --push-to-hub against a stand-in for the Hub on loopback."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from recipes import generate, wan22_moe_low_high_noise, wan_lora
from reeltune.common.errors import UserError
from reeltune.common.run import cli
from tests import tiny
from tests.configs import hub as hub_cache
from tests.docs import pages
from tests.flags import override

HOSTILE = "a <img src=x onerror=1> ](http://x) **red** ``` 'square' $(rm) {{ 1 }} --- | \\"
FLAGS = "--frames 5 --height 32 --width 32 --steps 1 --rank 2 --lr 0.05 --eval-every 0 --sample-every 0"


def train(model, clips, output, flags="", *words, recipe=wan_lora):
    usual = f"--model {model} --data {clips} --output {output} {FLAGS}"
    recipe.main(cli.parse(recipe.Config, [*override(usual, flags), *words]))
    return output / "README.md"


def test_a_push_is_private_and_holds_the_card_weights_and_samples_only(hub_server, tiny_wan, clips, tmp_path):
    hub_server.refuse, flags = "/commit/", "--push-to-hub someone/ring --sample-every 1 --sample-steps 1"
    with pytest.raises(UserError, match="same command tries the upload again"):
        train(tiny_wan, clips, tmp_path, flags)
    hub_server.refuse = "nothing"
    train(tiny_wan, clips, tmp_path, flags)
    assert "someone/ring" not in (tmp_path / "config.yaml").read_text()
    pushed = hub_server.repositories["someone/ring"]
    assert pushed["private"] and all((tmp_path / name).read_bytes() == data for name, data in pushed["files"].items())
    assert {name.partition("/")[0] for name in pushed["files"]} == {"README.md", "lora", "samples"}
    header = yaml.safe_load(pushed["files"]["README.md"].split(b"---\n")[1])
    assert {"lora/comfyui.safetensors", *(entry["output"]["url"] for entry in header["widget"])} < pushed[
        "files"
    ].keys()
    assert not [name for name, data in pushed["files"].items() if bytes(tmp_path.parent) in data]


@pytest.mark.parametrize(
    ("name", "refuse", "message"),
    [
        ("someone/ring", "nothing", "is public.*--hub-public"),
        ("someone/ring", "/auth-check", "hf auth login"),
        ("a/b/c", "nothing", "no repository name"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_training(
    hub_server, tiny_wan, clips, tmp_path, name, refuse, message
):
    hub_server.repositories["someone/ring"], hub_server.refuse = {"private": False, "files": {}}, refuse
    with pytest.raises(UserError, match=f"(?s){message}"):
        train(tiny_wan, clips, tmp_path, f"--push-to-hub {name}")
    assert not (tmp_path / "data_report.json").exists()


def test_the_cards_text_stays_text_and_an_edited_card_stays(tiny_wan, clips, tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps([{"prompt": HOSTILE}]))
    flags = f"--sample-every 1 --sample-steps 1 --prompts {tmp_path}/prompts.json"
    card = train(tiny_wan, clips, tmp_path / "my_*run*", flags, "--trigger", "<b>_x_")
    _, header, body = card.read_text().split("---\n", 2)
    assert yaml.safe_load(header)["widget"][0]["text"] == HOSTILE
    tokens = MarkdownIt().parse(body)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "softbreak", "link_open", "link_close", "code_inline"}
    text = "".join(child.content for child in inline)
    assert HOSTILE in text and "<b>_x_" in text and "my_*run*" in text
    command, script = (token.content for token in tokens if token.type == "fence")
    assert f"--prompt={HOSTILE}" in shlex.split(command) and repr(HOSTILE) in script

    card.write_text("My own words.")
    train(tiny_wan, clips, card.parent, f"{flags} --steps 2", "--trigger", "<b>_x_")
    assert card.read_text() == "My own words."


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (hub_cache.WAN_1_3B, ""),
        pytest.param(hub_cache.WAN_1_3B, "--full", marks=pytest.mark.exhaustive),
        pytest.param(hub_cache.T2V_A14B, "--steps 2 --switch-every 1", marks=pytest.mark.exhaustive),
        pytest.param(hub_cache.I2V_480P, "", marks=pytest.mark.exhaustive),
    ],
)
def test_both_snippets_of_the_card_run_as_they_stand(clips, tmp_path, monkeypatch, name, flags):
    from PIL import Image

    folder = tiny.wan_folder(hub_cache.snapshot(tmp_path / "hub", name), hub_cache.VARIANTS[name])
    (folder / "reeltune.json").write_text('{"sample_steps": 2}')
    hub_cache.use(tmp_path / "hub", monkeypatch)
    recipe = wan22_moe_low_high_noise if name == hub_cache.T2V_A14B else wan_lora
    card = train(name, clips, tmp_path / "run", flags, recipe=recipe)
    assert f"base_model: {name}\n" in card.read_text()
    monkeypatch.chdir(card.parent)
    Image.new("RGB", (32, 32)).save("first.png")
    (command,), (script,) = pages.blocks(card, "bash"), pages.blocks(card, "python")
    generate.main(cli.parse(generate.Config, shlex.split(command)[2:]))
    Path("out.mp4").unlink()
    exec(script, names := {})
    assert len(names["video"]) == 5 and Path("out.mp4").stat().st_size > 500
    assert flags == "--full" or all(
        model.peft_config
        for part, model in names["pipe"].components.items()
        if part.startswith("transformer") and model
    )
