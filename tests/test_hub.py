"""Finding a model's files, with Hugging Face's own client and a stand-in for its server."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
import support

from tfpipe import UserError
from tfpipe.plumbing import hub

CONFIG, PICKLE, INDEX = {"config.json": "{}"}, "pytorch_model.bin", "model.safetensors.index.json"
REPOSITORIES = {
    "a/plain": {"main": CONFIG | {hub.WEIGHTS: "new"}, "v1": CONFIG | {hub.WEIGHTS: "old"}},
    "a/sharded": {
        "main": CONFIG
        | {"1.safetensors": "one", "2.safetensors": "two"}
        | {INDEX: json.dumps({"weight_map": {"x": "2.safetensors", "y": "1.safetensors"}})}
    },
    "a/pickled": {
        "main": CONFIG | {PICKLE: "now"},
        "refs/pr/1": CONFIG | {PICKLE: "now", hub.WEIGHTS: "a stranger's"},
        "refs/pr/2": CONFIG | {PICKLE: "earlier", hub.WEIGHTS: "outdated"},
        "refs/pr/3": CONFIG | {PICKLE: "now", hub.WEIGHTS: "converted"},
    },
    "a/unconverted": {"main": CONFIG | {PICKLE: "now"}},
}
ASK = """
import json, sys
from tfpipe import UserError
from tfpipe.plumbing import hub
import time; time.sleep = lambda _: None  # The client waits between its tries.
def ask(model):
    try:
        return [open(path).read() for path in hub.weight_files(model)]
    except UserError as error:
        return str(error)
print(json.dumps({model: ask(model) for model in sys.argv[1:]}))
"""


def digest(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = r"/(?:api/models/)?(a/\w+)/([\w-]+)/?([^/?]*)/?([^?]*)"
        name, action, revision, file = map(unquote, re.match(route, self.path).groups())
        revisions = REPOSITORIES.get(name, {})
        files = revisions.get(revision)
        if name == "a/gated":
            return self.answer("", 401, **{"X-Error-Code": "GatedRepo"})
        if action == "discussions":
            pulls = [
                {"num": n, "author": {"name": "SFconvertbot" if n > 1 else "someone"}}
                | {"title": "", "status": "open", "isPullRequest": True}
                | {"repo": {"name": name, "type": "model"}, "createdAt": "2024-01-01T00:00:00.000Z"}
                for n in range(1, len(revisions))
            ]
            return self.answer(json.dumps({"count": len(pulls), "start": 0, "discussions": pulls}))
        if not files:
            return self.answer(
                "", 404, **{"X-Error-Code": "RevisionNotFound" if revisions else "RepoNotFound"}
            )
        if action == "paths-info":
            return self.answer(
                json.dumps(
                    [{"type": "file", "path": PICKLE, "size": 1, "oid": digest(files[PICKLE])}]
                )
            )
        commit = {"X-Repo-Commit": digest(files)}
        if file not in files:
            return self.answer("", 404, **commit, **{"X-Error-Code": "EntryNotFound"})
        return self.answer(files[file], ETag=digest(files[file]), **commit)

    do_HEAD = do_POST = do_GET

    def answer(self, content, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content.encode() * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def test_revisions_shards_conversions_and_refusals(tmp_path):
    weights = {
        "a/plain": ["new"],
        "a/plain@v1": ["old"],
        "a/sharded": ["one", "two"],
        "a/pickled": ["converted"],
    }
    refusals = {
        "a/gated": "is gated",
        "a/plain@v9": "no branch, tag or commit 'v9'",
        "a/unconverted": "never opens those",
        "a/nothing": "Unknown model",
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "1500000000",  # As it may be set for a slow mirror.
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        variables = (
            os.environ | variables | {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        )
        found = support.run_python(ASK, *weights, *refusals, env=variables)
        server.shutdown()
    assert {name: found[name] for name in weights} == weights
    for name, message in refusals.items():
        assert message in found[name]
    for switch, cause in (({}, "cannot be reached"), ({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE")):
        found = support.run_python(ASK, *weights, "a/other", env=variables | switch)
        assert re.search(f"offline .*{cause}", found.pop("a/other"))
        assert found == weights


def test_a_cached_file_is_found_without_the_network(monkeypatch):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    hub.need_file(model, hub.CONFIG)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("It asked.")
    )
    assert hub.find_any(model, ("no-such-file", hub.CONFIG))


def test_a_folder_has_only_its_own_files(tmp_path):
    (tmp_path / "vocab.txt").touch()
    assert hub.find_any(str(tmp_path), ("tokenizer.json", "vocab.txt"))
    assert not hub.find_any(str(tmp_path), ("tokenizer.json",))
    (tmp_path / hub.CONFIG).write_text("{}")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"x": "../other.safetensors"}}))
    with pytest.raises(UserError, match="lie beside it"):
        hub.weight_files(str(tmp_path))


def test_a_tokenizer_out_of_reach_is_named_as_such(monkeypatch):
    from tfpipe.tokenizer import bundle

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="offline"):
        bundle.resolve("a/other@v1")
