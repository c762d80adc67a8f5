"""Hub dataset ids and dataset cards, against a mock transport that serves folders. No socket is opened."""

import hashlib
import json
import re
import socket
from urllib.parse import unquote

import datasets
import huggingface_hub
import pytest
import yaml
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx

from reeltune.common.errors import UserError
from tests.data.layouts import CAPTIONS, as_csv, contents, parquet, parquet_splits, read, save, webdataset

MAIN, OLD = "a" * 40, "b" * 40


class MockHub:
    """Serves `root/<commit>` as the dataset `someone/clips`, and records the requests and the downloaded files."""

    def __init__(self, root):
        self.root, self.main, self.requests, self.downloads, self.gated = root, root / MAIN, [], set(), False

    def __call__(self, request):
        self.requests.append(request.url)
        match = re.fullmatch(
            r"(?:/api)?/datasets/someone/clips(?:/(?P<action>[\w-]+)/(?P<revision>[^/]+)/?(?P<path>.*))?",
            unquote(request.url.path),
        )
        if not match:
            return self.error("RepoNotFound")
        commit = {None: MAIN, "main": MAIN, MAIN: MAIN, "v1": OLD, OLD: OLD}.get(match["revision"])
        if commit is None:
            return self.error("RevisionNotFound")
        folder = self.root / commit
        path = folder / (match["path"] or "")
        if match["action"] in (None, "revision"):
            names = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*.*")]
            return httpx.Response(200, json={"id": "someone/clips", "sha": commit, "siblings": names})
        if match["action"] == "paths-info":
            paths = [folder / name for name in httpx.QueryParams(request.read().decode()).get_list("paths")]
            return httpx.Response(200, json=[self.entry(path, folder) for path in paths if path.exists()])
        if not path.exists():
            return self.error("EntryNotFound", commit=commit)
        if match["action"] == "tree":
            recursive = request.url.params.get("recursive", "").lower() == "true"
            return httpx.Response(200, json=[self.entry(p, folder) for p in path.glob("**/*" if recursive else "*")])
        if self.gated and match["path"] != "README.md":
            return self.error("GatedRepo", status=403)
        content = path.read_bytes()
        headers = {
            "X-Repo-Commit": commit,
            "ETag": self.entry(path, folder)["oid"],
            "Content-Length": str(len(content)),
        }
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers)
        self.downloads.add(match["path"])
        return httpx.Response(200, headers=headers, content=content)

    def entry(self, path, folder):
        content = path.read_bytes() if path.is_file() else b""
        kind, oid = "file" if path.is_file() else "directory", hashlib.sha1(content).hexdigest()
        return {"type": kind, "path": str(path.relative_to(folder)), "size": len(content), "oid": oid}

    def error(self, code, status=404, commit=MAIN):
        return httpx.Response(status, headers={"X-Error-Code": code, "X-Repo-Commit": commit})


def set_offline(monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = MockHub(tmp_path / "remote")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("a host was looked up"))
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("a socket was opened"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    set_offline(monkeypatch, False)
    hooks = {"request": [_http.hf_request_event_hook]}  # it enforces offline mode
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(mock), event_hooks=hooks))
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)


def card(folder, **configs):
    """Write a dataset card. Each config maps its splits to a pattern."""
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    save(folder / "README.md", f"---\n{yaml.safe_dump({'configs': listed})}---\nClips.\n")


def shard(path, *captions):
    parquet(path, [{"video": {"bytes": caption.encode(), "path": None}, "caption": caption} for caption in captions])


def two_configs(folder):
    """The names of the files say nothing, so only the card can tell configs and splits apart."""
    shard(folder / "x/0.parquet", "001", "NA")
    shard(folder / "x/1.parquet", "held out")
    shard(folder / "y/0.parquet", "large")
    card(folder, small={"train": "x/0.parquet", "test": "x/1.parquet"}, large={"train": "y/*.parquet"})


def videofolders(folder):
    for size in ("small", "large"):
        rows = [{"file_name": "a.mp4", "text": "001"}, {"file_name": "b.mp4", "text": "NA"}]
        save(folder / size / "metadata.csv", as_csv(rows))
        for name in ("a.mp4", "b.mp4"):
            save(folder / size / name, f"{size} {name}")
    card(folder, small={"train": "small/*"}, large={"train": "large/*"})


def captions(source, tmp_path, **options):
    return [caption for caption, _ in contents(read(source, tmp_path / "cache", **options))]


@pytest.mark.parametrize("local", [False, True])
def test_the_card_decides_configs_and_splits(hub, tmp_path, local):
    two_configs(hub.main)
    source = hub.main if local else "someone/clips"
    assert contents(read(source, tmp_path / "cache", config="small")) == [("001", b"001"), ("NA", b"NA")]
    assert "y/0.parquet" not in hub.downloads
    assert captions(source, tmp_path, config="small", held_out=True) == ["held out"]
    assert captions(source, tmp_path, config="large") == ["large"]
    assert captions(source, tmp_path, data_files=("*/0.parquet",)) == ["001", "NA", "large"]
    for options, message in [
        ({}, "has the configs small, large. Choose one with --data-config"),
        ({"config": "tiny"}, "no such config. It has: small, large"),
        ({"config": "small", "split": "dev"}, "no split dev. It has: test, train"),
        ({"data_files": ("z/*",)}, r"data files found.*Check --data-files"),
    ]:
        with pytest.raises(UserError, match=message):
            read(source, tmp_path / "cache", **options)
    assert bool(hub.requests) != local


def test_revisions_stay_apart_offline_too(hub, tmp_path, monkeypatch):
    for commit, caption in ((MAIN, "new"), (OLD, "old")):
        shard(hub.root / commit / "data/0.parquet", caption)
        card(hub.root / commit, default={"train": "data/*"})
    for offline in (False, True):
        set_offline(monkeypatch, offline)
        assert captions("someone/clips@v1", tmp_path) == ["old"]
        assert captions("someone/clips", tmp_path) == ["new"]
    with pytest.raises(UserError, match="check the connection"):
        read("someone/clips", tmp_path / "cache", data_files=("more/*",))


def test_a_videofolder_keeps_its_captions_as_text(hub, tmp_path, monkeypatch):
    videofolders(hub.main)
    for offline in (False, True):
        set_offline(monkeypatch, offline)
        rows = read("someone/clips", tmp_path / "cache", config="large")
        assert contents(rows) == [("001", b"large a.mp4"), ("NA", b"large b.mp4")]


@pytest.mark.parametrize("index", ["data/0.parquet", "data/0.jsonl"])
def test_the_clips_that_a_table_names_are_downloaded(hub, tmp_path, index):
    record = {"video": "clips/a.mp4", "caption": "001"}
    if index.endswith("parquet"):
        parquet(hub.main / index, [record])
    else:
        save(hub.main / index, json.dumps(record))
    save(hub.main / "clips/a.mp4", "a")
    card(hub.main, default={"train": index})
    assert contents(read("someone/clips", tmp_path / "cache")) == [("001", b"a")]


@pytest.mark.parametrize("local", [False, True])
def test_a_sidecar_folder_needs_no_card_and_takes_data_files(hub, tmp_path, local):
    for name in ("cats/a", "dogs/b"):
        save(hub.main / f"{name}.mp4", name)
        save(hub.main / f"{name}.txt", name)
    source = hub.main if local else "someone/clips"
    for pattern in ("dogs/*", "dogs/*.mp4"):
        assert captions(source, tmp_path, data_files=(pattern,)) == ["dogs/b"]
    assert captions(source, tmp_path) == ["cats/a", "dogs/b"]


@pytest.mark.parametrize("has_card", [False, True])
def test_a_snapshot_in_the_hubs_cache_is_read_offline(hub, tmp_path, monkeypatch, has_card):
    repository = tmp_path / "hub/datasets--someone--clips"
    parquet_splits(snapshot := repository / "snapshots" / MAIN)
    save(repository / "refs/main", MAIN)
    if has_card:
        card(snapshot, default={"train": "data/train-*", "test": "data/test-*"})
    set_offline(monkeypatch, True)
    assert captions("someone/clips", tmp_path, held_out=True) == ["held out"]
    with pytest.raises(UserError, match="no such folder or file, and the Hub"):
        read("someone/other", tmp_path / "cache")
    assert not hub.requests


@pytest.mark.parametrize("source", ["someone/other", "someone/clips@v9", "someone/clips"])
def test_a_missing_or_gated_dataset_gets_a_short_message(hub, tmp_path, source):
    two_configs(hub.main)
    hub.gated = True
    with pytest.raises(UserError, match="hf auth login") as caught:
        read(source, tmp_path / "cache", config="small")
    assert source in str(caught.value) and len(str(caught.value)) < 400


def test_a_cards_splits_of_sidecar_folders_keep_every_format(hub, tmp_path):
    for name in ("x/a.mp4", "x/b.m4v", "y/c.mp4", "y/d.m4v"):
        save(save(hub.main / name, name).with_suffix(".caption"), name)
    card(hub.main, default={"train": "x/*", "test": "y/*"})
    assert captions("someone/clips", tmp_path) == ["x/a.mp4", "x/b.m4v"]
    assert captions("someone/clips", tmp_path, held_out=True) == ["y/c.mp4", "y/d.m4v"]


def test_data_files_downloads_one_shard_of_a_webdataset(hub, tmp_path):
    hub.root.mkdir()
    webdataset(hub.main)
    assert captions("someone/clips", tmp_path, data_files=("shard-0.tar",)) == [*CAPTIONS.values()][:2]
    assert hub.downloads == {"shard-0.tar"}


def test_a_local_card_cannot_start_a_download(hub, tmp_path):
    card(tmp_path / "data", default={"train": "hf://datasets/someone/clips/x/0.parquet"})
    with pytest.raises(UserError, match="names a URL"):
        read(tmp_path / "data", tmp_path / "cache")
    assert not hub.requests
