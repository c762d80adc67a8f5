"""The model card, and --push-to-hub against a stand-in for the Hub on loopback."""

import base64
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants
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


class Hub(BaseHTTPRequestHandler):
    """The calls that create a repository and commit small files. The server holds `repositories` and `refuse`."""

    def do_GET(self):
        if self.server.refuse in self.path:
            return self.answer(401, {"error": "Invalid credentials"})
        self.answer(200, {"id": "someone/ring", "private": self.server.repositories["someone/ring"]["private"]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url, repositories = f"http://127.0.0.1:{self.server.server_port}/someone/ring", self.server.repositories
        if self.server.refuse in self.path:
            self.answer(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            asked, exists = json.loads(body), "someone/ring" in repositories
            private = asked.get("private") or asked.get("visibility") == "private"
            repositories.setdefault("someone/ring", {"private": private, "files": {}})
            self.answer(409 if exists else 200, {"url": url})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer(200, {"files": [{"path": file["path"]} | mode for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            repositories["someone/ring"]["files"] |= {f["path"]: base64.b64decode(f["content"]) for f in added}
            self.answer(200, {"commitUrl": f"{url}/commit/{'a' * 40}", "commitOid": "a" * 40})
        else:
            self.answer(200, {})

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.refuse = {}, "nothing"
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_push_is_private_and_holds_the_card_weights_and_samples_only(hub, tiny_wan, clips, tmp_path):
    hub.refuse, flags = "/commit/", "--push-to-hub someone/ring --sample-every 1 --sample-steps 1"
    with pytest.raises(UserError, match="same command tries the upload again"):
        train(tiny_wan, clips, tmp_path, flags)
    hub.refuse = "nothing"
    train(tiny_wan, clips, tmp_path, flags)
    pushed = hub.repositories["someone/ring"]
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
def test_a_push_that_cannot_work_is_refused_before_training(hub, tiny_wan, clips, tmp_path, name, refuse, message):
    hub.repositories["someone/ring"], hub.refuse = {"private": False, "files": {}}, refuse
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
