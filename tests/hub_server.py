"""A stand-in for the Hub on loopback, with the calls that create a repository and commit small files."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from huggingface_hub import constants


class Hub(BaseHTTPRequestHandler):
    """The server holds `repositories`, and answers 401 to a path that has its `refuse` in it."""

    @property
    def name(self):
        return "/".join(self.path.partition("?")[0].split("/")[3:5])

    def do_GET(self):
        if self.server.refuse in self.path:
            return self.answer(401, {"error": "Invalid credentials"})
        self.answer(200, {"id": self.name, "private": self.server.repositories[self.name]["private"]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url, repositories = f"http://127.0.0.1:{self.server.server_port}", self.server.repositories
        if self.server.refuse in self.path:
            self.answer(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            exists = (name := f"{asked['organization']}/{asked['name']}") in repositories
            private = asked.get("private") or asked.get("visibility") == "private"
            repositories.setdefault(name, {"private": private, "files": {}})
            self.answer(409 if exists else 200, {"url": f"{url}/{name}"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer(200, {"files": [{"path": file["path"]} | mode for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            repositories[self.name]["files"] |= {f["path"]: base64.b64decode(f["content"]) for f in added}
            self.answer(200, {"commitUrl": f"{url}/{self.name}/commit/{'a' * 40}", "commitOid": "a" * 40})
        else:
            self.answer(200, {})

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.refuse = {}, "nothing"
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
