"""A stand-in for the Hugging Face Hub on loopback, with the calls that its real client makes."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER, TOKEN = "ada", "token-of-ada"

_REPO = r"([\w.-]+/[\w.-]+)"
_LARGE = re.compile(r"\.(onnx|pt)\Z|tfevents")  # these go through Git LFS, as on the hub


@dataclass
class Repository:
    private: bool = False
    commits: list[dict[str, bytes]] = field(default_factory=lambda: [{".gitattributes": b"\n"}])
    messages: list[str] = field(default_factory=list)

    @property
    def files(self):
        return self.commits[-1]

    def number_of(self, revision):
        ids = {commit_id(number): number for number in range(len(self.commits))}
        return (ids | {"main": len(self.commits) - 1}).get(revision)


def commit_id(number):
    return f"{number + 1:040x}"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}
        self.received = []  # each request, with its headers and its body
        self.refuses = lambda method, path: False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, repo_id, files, private=False):
        """As somebody else might have."""
        encoded = {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}
        self.repositories[repo_id] = Repository(private, [encoded])


class _RefusalError(Exception):
    """A status, and the hub's code for the error."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        self.server.received.append(f"{self.command} {path}\n{self.headers}".encode() + self.body)
        self.reply_headers = {}
        try:
            if self.server.refuses(self.command, path):
                raise _RefusalError(400, "Refused")
            status, reply = 200, self.route(path)
        except _RefusalError as refusal:
            status, self.reply_headers["X-Error-Code"] = refusal.args
            reply = {"error": refusal.args[1]}
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {**self.reply_headers, "Content-Length": len(data)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = answer  # noqa: N815

    def route(self, path):
        for pattern, respond in {
            "/api/repos/create": self.create,
            "/api/validate-yaml": dict,
            rf"/api/models/{_REPO}(?:/revision/(.+))?": self.describe,
            rf"/api/models/{_REPO}/preupload/main": self.choose_modes,
            rf"/api/models/{_REPO}/commit/main": self.commit,
            rf"/{_REPO}\.git/info/lfs/objects/batch": self.offer_places,
            r"/large/(\w+)": self.store,
            rf"/{_REPO}/resolve/(\w+)/(.+)": self.serve,
        }.items():
            if found := re.fullmatch(pattern, path):
                return respond(*found.groups())
        raise _RefusalError(404, "NoSuchCall")

    def require_owner(self, repo_id):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise _RefusalError(401, "RepoNotFound")
        if not repo_id.startswith(f"{USER}/"):
            raise _RefusalError(403, "Forbidden")

    def find(self, repo_id, revision):
        if not (repository := self.server.repositories.get(repo_id)):
            raise _RefusalError(404, "RepoNotFound")
        if repository.private:
            self.require_owner(repo_id)
        if (number := repository.number_of(revision or "main")) is None:
            raise _RefusalError(404, "RevisionNotFound")
        return repository, number

    def create(self):
        asked = json.loads(self.body)
        self.require_owner(repo_id := f"{asked['organization']}/{asked['name']}")
        private = asked.get("visibility") == "private" or bool(asked.get("private"))
        self.server.repositories.setdefault(repo_id, Repository(private))
        return {"url": f"{self.server.url}/{repo_id}"}

    def describe(self, repo_id, revision):
        repository, number = self.find(repo_id, revision)
        siblings = [{"rfilename": path} for path in repository.commits[number]]
        sha = commit_id(number)
        return {"id": repo_id, "sha": sha, "private": repository.private, "siblings": siblings}

    def choose_modes(self, repo_id):
        self.require_owner(repo_id)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if _LARGE.search(path) else "regular" for path in paths}
        return {
            "files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]
        }

    def offer_places(self, repo_id):
        self.require_owner(repo_id)
        objects = json.loads(self.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.server.url}/large/{each['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, _):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        return {}

    def commit(self, repo_id):
        self.require_owner(repo_id)
        repository = self.server.repositories[repo_id]
        files = dict(repository.files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                repository.messages.append(value["summary"])
            elif kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        repository.commits.append(files)
        sha = commit_id(len(repository.commits) - 1)
        return {"commitUrl": f"{self.server.url}/{repo_id}/commit/{sha}", "commitOid": sha}

    def serve(self, repo_id, revision, path):
        repository, number = self.find(repo_id, revision)
        if (data := repository.commits[number].get(path)) is None:
            raise _RefusalError(404, "EntryNotFound")
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        self.reply_headers = {"X-Repo-Commit": commit_id(number), "ETag": tag}
        return data
