"""A Hugging Face hub on loopback: as much of its protocol as an upload takes, with the repositories in memory."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, READ_TOKEN = "hf_OfTheMockForWriting", "hf_OfTheMockForReading"
_ROLES = {f"Bearer {TOKEN}": "write", f"Bearer {READ_TOKEN}": "read"}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.clear()

    def clear(self):
        # Repository -> branch -> name -> bytes.
        self.repositories, self.private = {}, {}
        self.large_files, self.messages, self.requests = {}, [], []
        # The name of a method of the handler -> the status that it fails with.
        self.failures = {}

    def files(self, repository, branch="main"):
        return self.repositories[repository][branch]


class _Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("account", r"/api/whoami-v2"),
        ("create", r"/api/repos/create"),
        ("validate", r"/api/validate-yaml"),
        *((name, rf"/api/models/([^/]+/[^/]+)/{name}/([^/]+)") for name in ("branch", "tree", "preupload", "commit")),
        ("info", r"/api/models/([^/]+/[^/]+)(?:/revision/.*)?"),
        ("batch", r"/.*\.git/info/lfs/objects/batch"),
        ("store", r"/storage/(\w+)"),
    )

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, sender = urlsplit(self.path).path, self.headers.get("Authorization")
        name, found = next((name, found) for name, route in self.ROUTES if (found := re.fullmatch(route, path)))
        self.server.requests.append(name)
        self.role = _ROLES.get(sender)
        if status := self.server.failures.get(name) or (not self.role and name != "store" and 401):
            answer = {"error": f"not for {sender}"}
        else:
            status, answer = getattr(self, name)(*map(unquote, found.groups()))
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def account(self):
        return 200, {"name": "me", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": self.role}}}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        is_new = name not in self.server.repositories
        self.server.repositories.setdefault(name, {"main": {}})
        self.server.private.setdefault(name, asked.get("private", asked.get("visibility") == "private"))
        return 200 if is_new else 409, {"url": f"{self.server.url}/{name}"}

    def validate(self):
        return 200, {}

    def info(self, name):
        if name not in self.server.repositories:
            return 404, {}
        return 200, {"id": name, "private": self.server.private[name], "sha": "0" * 40}

    def branch(self, name, branch):
        self.server.repositories[name].setdefault(branch, dict(self.server.files(name)))
        return 200, {}

    def tree(self, name, branch):
        files = self.server.files(name, branch)
        return 200, [{"type": "file", "path": path, "size": len(files[path]), "oid": "0"} for path in files]

    def preupload(self, name, branch):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for one in (one for one in objects if one["oid"] not in self.server.large_files):
            one["actions"] = {"upload": {"href": f"{self.server.url}/storage/{one['oid']}"}}
        return 200, {"transfer": "basic", "objects": objects}

    def store(self, oid):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        return 200, {}

    def commit(self, name, branch):
        files = self.server.files(name, branch)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                self.server.messages.append(value["summary"])
            elif kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def log_message(self, *given):
        pass
