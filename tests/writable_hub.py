"""A hub on the loopback address that takes pushes from the real huggingface_hub, through LFS."""

import base64
import hashlib
import http.server
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import yaml

TOKEN, READ_ONLY_TOKEN = "dummy-token-that-writes", "dummy-token-that-reads"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b""})
    commits: int = 0

    @property
    def sha(self):
        return f"{self.commits:040x}"


def _is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def _oid(name, content):
    if _is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.received.append((self.command, path, body))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.command == "PUT":
            server.blobs[hashlib.sha256(body).hexdigest()] = body
            server.on_upload()
            status, answer = 200, {}
        elif token not in (TOKEN, READ_ONLY_TOKEN):
            status, answer = 401, {"error": "Invalid credentials in Authorization header"}
        elif self.command == "POST" and token != TOKEN:
            status, answer = 403, {"error": "You don't have the rights"}
        else:
            status, answer = self._route(path, body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(content))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def _route(self, path, body):
        server = self.server
        if path == "/api/whoami-v2":
            return 200, {"name": "ada"}
        if path == "/api/validate-yaml":
            content = json.loads(body)["content"]
            header = yaml.safe_load(content.split("---")[1]) if content[:3] == "---" else {}
            if header.get("license") == "no-such-licence":
                return 400, {"errors": [{"message": '"license" must be one of the known'}]}
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            server.repositories.setdefault(name, Repository(private))
            return 200, {"url": f"{server.url}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"upload": {"href": f"{server.url}/blob"}}
            return 200, {
                "objects": [own | {"actions": upload} for own in json.loads(body)["objects"]]
            }
        parts = path.split("/")[3:]
        name, action = "/".join(parts[:2]), parts[2:3]
        if (repository := server.repositories.get(name)) is None:
            return 404, {"error": "Repository not found"}
        if action == ["preupload"]:
            return 200, {
                "files": [_mode(own["path"], repository) for own in json.loads(body)["files"]]
            }
        if action == ["commit"]:
            return self._commit(name, repository, map(json.loads, body.splitlines()))
        siblings = [{"rfilename": own} for own in repository.files]
        facts = {"id": name, "private": repository.private, "sha": repository.sha}
        return 200, facts | {"siblings": siblings}

    def _commit(self, name, repository, lines):
        for line in lines:
            kind, value = line["key"], line["value"]
            if kind == "header" and value["parentCommit"] != repository.sha:
                return 412, {"error": "A commit has happened since"}
            if kind == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repository.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del repository.files[value["path"]]
        repository.commits += 1
        url = f"{self.server.url}/{name}/commit/{repository.sha}"
        return 200, {"commitUrl": url, "commitOid": repository.sha}

    def log_message(self, *_):
        pass


def _mode(name, repository):
    oid = _oid(name, repository.files[name]) if name in repository.files else None
    mode = "lfs" if _is_large(name) else "regular"
    return {"path": name, "uploadMode": mode, "shouldIgnore": False, "oid": oid}


@contextmanager
def serving():
    """Run it. `received` lists each request, and `on_upload` is called for each large file."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.blobs, server.received = {}, {}, []
        server.on_upload = lambda: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
