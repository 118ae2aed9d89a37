"""A model hub on loopback, which serves folders and can refuse to list them."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(ThreadingHTTPServer):
    """Serves `root/NAME/BRANCH` as `org/NAME`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.refused = {}
        """The status to answer with, by a pattern of the path."""
        self.gives_reasons = True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        for pattern, status in self.server.refused.items():
            if re.search(pattern, path):
                return self.answer(status)
        if not (parts := re.fullmatch(r"(?:/api/models)?/org/([^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)):
            return self.answer(404)
        repo, action, revision, name = parts.groups()
        branch = next((b for b, commit in COMMITS.items() if commit == revision), revision or "main")
        folder = self.server.root / repo / branch
        if repo == "gated":
            return self.refuse(401, "GatedRepo")
        if not folder.is_dir():
            return self.refuse(404, "RevisionNotFound" if folder.parent.is_dir() else "RepoNotFound")
        if action == "tree":
            files = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in folder.iterdir()]
            return self.answer(200, json.dumps(files).encode())
        if action != "resolve":
            return self.answer(200, json.dumps({"id": f"org/{repo}", "sha": COMMITS[branch]}).encode())
        if not (folder / name).is_file():
            return self.refuse(404, "EntryNotFound")
        body = (folder / name).read_bytes()
        return self.answer(200, body, {"X-Repo-Commit": COMMITS[branch], "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def refuse(self, status, reason):
        self.answer(status, headers={"X-Error-Code": reason} if self.server.gives_reasons else {})

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
