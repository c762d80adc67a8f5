"""A stand-in for the Hub on loopback: the three endpoints that huggingface_hub downloads a model through."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    """Serves the folder that was last published, under any model id."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.downloaded, self.gated = {}, [], False

    def publish(self, folder):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.commits[commit := f"{len(self.commits) + 1:040x}"] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts, hub = unquote(urlparse(self.path).path).split("/")[1:], self.server
        if parts[0] == "api" and parts[4:5] == ["tree"]:
            files = hub.commits[parts[5]].items()
            tree = [{"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in files]
            return self.answer(json.dumps(tree).encode())
        if parts[0] == "api":
            return self.answer(json.dumps({"id": "/".join(parts[2:4]), "sha": list(hub.commits)[-1]}).encode())
        if hub.gated:
            return self.answer(b"", 401, {"X-Error-Code": "GatedRepo"})
        data = hub.commits[parts[3]][name := "/".join(parts[4:])]
        hub.downloaded += [name] * (self.command == "GET")
        return self.answer(data, headers={"ETag": f'"{oid(data)}"', "X-Repo-Commit": parts[3]})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(cache, monkeypatch):
    """Point huggingface_hub at a new stand-in, with an empty cache."""
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(cache / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
