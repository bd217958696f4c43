"""A loopback server that answers the two Hugging Face Hub requests of a download: listing and file."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from models import tiny_llama

COMMIT = "c0ffee" * 6 + "c0de"


class HubStandIn(ThreadingHTTPServer):
    """Serves `repositories`, {"org/repo": {file name: bytes}}, and records what it is asked."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.commit = COMMIT
        self.gated = set()
        self.requests = []
        self.downloads = []
        self.may_send = threading.Event()  # while it is clear, a file's content is held back
        self.may_send.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


def publish(hub, names):
    hub.repositories.setdefault("org/m", {}).update({name: b"GGUF" + name.encode() for name in names})


def publish_weights(hub, tmp_path, **changes):
    folder = tiny_llama.write_folder(tmp_path / "published", **changes)
    hub.repositories["org/m"] = {path.name: path.read_bytes() for path in folder.iterdir()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/revision/.+)?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        if match is None or match[1] not in hub.repositories:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = hub.repositories[match[1]]
        if listing:
            info = {"id": match[1], "sha": hub.commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode(), {"Content-Type": "application/json"})
        if match[1] in hub.gated:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(match[2])
            hub.may_send.wait(60)
        content = files[match[2]]
        return self.answer(200, content, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(content),
            "X-Repo-Commit": self.server.commit,
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
