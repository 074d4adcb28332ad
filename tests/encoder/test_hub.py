"""Downloads and the cache, against a small hub on loopback."""

import errno
import hashlib
import json
import logging
import pickle
import random
import re
import shutil
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants, file_download

from tests.support import assert_close, run
from tests.tiny import VOCABULARY, save_tiny
from torchbertscore import BERTScore, Scorer

NAME, COMMIT, TOKEN = "lab/cased", "c0" * 20, "hf_letmein"
TEXTS = "The River", "the river"
LOST = "tokenizer_config.json"
SERVER_HEADERS = {"X-Repo-Commit": COMMIT}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(urlsplit(self.path).path, self.headers)
        self.send_response(status)
        headers = {} if status == 404 and self.server.is_plain else SERVER_HEADERS | headers
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.requests, self.failing = [], set()
        self.is_down = self.is_gated = False
        self.is_plain = False  # like a mirror, whose 404 does not say what is missing
        self.unlisted = set()
        self.trouble = lambda path: None  # the status with which a request fails
        self.before_sending = lambda file: None

    def answer(self, path, headers):
        self.requests.append(path)
        file = path.rpartition("/")[2]
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in self.files.items()}
        if self.is_down or file in self.failing:
            return 400, {}, b""  # a failure that the client does not retry for minutes
        if status := self.trouble(path):
            return status, {}, b""
        if NAME not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if re.search(f"/(revision|resolve)/(?!main|{COMMIT})", path):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        listed = {name: data for name, data in self.files.items() if name not in self.unlisted}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digests[name]}
                for name, data in listed.items()
            ]
            if file not in ("main", COMMIT):
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in listed]
            return 200, {}, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        if self.is_gated and headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        self.before_sending(file)
        return 200, {"ETag": f'"{digests[file]}"'}, self.files[file]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A cased BERT, which only `tokenizer_config.json` keeps from being lower-cased."""
    folder = tmp_path_factory.mktemp("cased")
    save_tiny("bert", folder)
    words = [*VOCABULARY[:5], "the", "river", "The", "River"]
    words += [f"W{number}" for number in range(len(VOCABULARY) - len(words))]
    for name in ("tokenizer.json", "special_tokens_map.json"):
        (folder / name).unlink(missing_ok=True)
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / LOST).write_text('{"do_lower_case": false}')
    return folder


@pytest.fixture(scope="module")
def expected(original):
    scores = Scorer(original, num_layers=1).score(*TEXTS)
    assert scores.f1 < 0.99
    return scores


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(original, cache, monkeypatch):
    server = Hub(original)
    url = server.url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    for module in (constants, file_download):  # older versions copy it into the second
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", str(cache), raising=False)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # holds a URL
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request for {host} bypassed the mock hub")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["listing", "no listing"])
def any_hub_version(request, monkeypatch):
    """Older versions of huggingface_hub keep no listing of a repository in the cache."""
    if request.param == "no listing":

        def no_listing(*arguments, **options):
            raise huggingface_hub.errors.CachedRepoTreeNotFoundError("none")

        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", no_listing)


def score(**settings):
    return Scorer(NAME, num_layers=1, **settings).score(*TEXTS)


def fetch_as_released(**options):
    """0.1.0 fetched all files at once."""
    return huggingface_hub.snapshot_download(NAME, **options)


@pytest.mark.usefixtures("any_hub_version")
@pytest.mark.parametrize("lost", [LOST, "vocab.txt"])
def test_a_copy_that_lost_a_file_is_an_error_offline_and_is_finished_online(hub, expected, lost):
    fetch_as_released(ignore_patterns=lost)
    hub.is_down = True
    with pytest.raises(ValueError, match=r"lacks .* in the cache.*connection"):
        score()
    hub.is_down, hub.requests = False, []
    assert_close(score(), expected)
    assert not any("safetensors" in path for path in hub.requests)
    hub.requests = []
    assert_close(score(), expected)
    assert hub.requests == []


@pytest.mark.usefixtures("any_hub_version")
def test_a_failed_download_leaves_nothing_that_passes_for_whole(hub, expected):
    hub.failing = {LOST}
    with pytest.raises(ValueError, match="could not be fetched"):
        score()
    with pytest.raises(ValueError, match="local_files_only forbids"):
        score(local_files_only=True)
    hub.failing = set()
    assert_close(score(), expected)


@pytest.mark.usefixtures("any_hub_version")
def test_a_copy_that_another_download_is_still_filling_is_waited_for(hub, expected):
    fetch_as_released(ignore_patterns=LOST)
    asked = threading.Semaphore(0)
    may_finish = threading.Event()
    hub.before_sending = lambda file: file != LOST or (asked.release(), may_finish.wait(60))
    with ThreadPoolExecutor() as pool:
        other = pool.submit(fetch_as_released)
        assert asked.acquire(timeout=60)
        ours, seen = pool.submit(score), len(hub.requests)
        while len(hub.requests) == seen and not ours.done():
            may_finish.wait(0.01)
        may_finish.set()
        assert_close(ours.result(), expected)
        other.result()


@pytest.mark.usefixtures("any_hub_version")
@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize("maker", ["this version", "0.1.0", "transformers"])
def test_a_whole_copy_needs_no_network(hub, maker, has_settings, recwarn):
    if not has_settings:  # as in many older repositories
        del hub.files[LOST]
        hub.files["vocab.txt"] = "\n".join(VOCABULARY).encode()
    if maker == "transformers":
        transformers.AutoTokenizer.from_pretrained(NAME)
        transformers.AutoModel.from_pretrained(NAME)
    else:
        fetch_as_released() if maker == "0.1.0" else score()
    hub.is_down, hub.requests = True, []
    offline = score()
    assert (offline.f1 < 0.99) == has_settings
    assert maker == "0.1.0" or hub.requests == []
    assert not [warning for warning in recwarn if "BERTScore" in warning.category.__name__]


@pytest.mark.usefixtures("any_hub_version")
def test_an_interrupted_download_shows_the_loss_where_the_vocabulary_does_not(hub, cache):
    hub.files["vocab.txt"] = "\n".join(VOCABULARY).encode()
    fetch_as_released(ignore_patterns=LOST)
    (cache / "models--lab--cased" / "blobs" / "0123.incomplete").touch()
    with pytest.raises(ValueError, match=f"lacks {LOST}"):
        score(local_files_only=True)


@pytest.fixture
def no_pauses(monkeypatch):
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr(huggingface_hub.utils._http, "time", clock)


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_turns_each_request_away_once_is_asked_again(hub, expected, status):
    hub.trouble = lambda path: hub.requests.count(path) == 1 and status
    assert_close(score(), expected)


@pytest.mark.usefixtures("no_pauses")
def test_a_hub_that_stays_busy_is_named_as_the_cause(hub):
    hub.trouble = lambda path: 429
    with pytest.raises(ValueError, match="status 429; try again later"):
        score()


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_a_mirror_without_an_api_serves_as_well(hub, expected, original, tmp_path, shard_size):
    model = transformers.AutoModel.from_pretrained(original)
    model.save_pretrained(tmp_path / "weights", max_shard_size=shard_size)
    del hub.files["model.safetensors"]
    hub.files |= {path.name: path.read_bytes() for path in (tmp_path / "weights").iterdir()}
    assert ("model.safetensors" in hub.files) == (shard_size == "1GB")
    hub.trouble = lambda path: path.startswith("/api/") and 404
    assert_close(score(), expected)
    hub.requests = []
    assert_close(score(), expected)
    assert hub.requests == []


@pytest.mark.usefixtures("any_hub_version")
@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_file_that_the_listing_leaves_out_is_fetched_all_the_same(
    hub, expected, is_empty, has_weights, is_plain
):
    if has_weights:
        for file in hub.files.keys() - {LOST}:
            huggingface_hub.hf_hub_download(NAME, file)
    hub.unlisted, hub.is_plain = set(hub.files) if is_empty else {LOST}, is_plain
    assert_close(score(), expected)
    hub.is_down, hub.requests = True, []
    assert_close(score(), expected)
    assert hub.requests == []


def test_another_programs_download_from_a_bad_listing_is_finished(hub, expected):
    hub.unlisted = {LOST}
    fetch_as_released()
    assert_close(score(), expected)


def test_a_false_note_of_an_earlier_release_is_overruled(hub, expected, cache):
    for file in hub.files.keys() - {LOST}:
        huggingface_hub.hf_hub_download(NAME, file)
    (notes := cache / "models--lab--cased" / ".no_exist" / COMMIT).mkdir(parents=True)
    for file in (LOST, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"):
        (notes / file).touch()
    assert_close(score(), expected)


def test_only_the_hub_library_writes_to_the_cache(hub, expected, cache):
    """The library records nothing after a plain 404, so any note would be ours."""
    hub.is_plain = True
    assert_close(score(), expected)
    assert not list(cache.glob("*/.no_exist"))
    hub.is_down = True
    program = (
        f"from torchbertscore import *; print(Scorer({NAME!r}, num_layers=1).score{TEXTS}.mean())"
    )
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    assert_close(float(run("-c", program, env=env)), expected.mean())


@pytest.mark.usefixtures("any_hub_version")
def test_a_vocabulary_without_its_merges_is_refused_offline(hub):
    hub.files |= {"vocab.json": b"{}", "merges.txt": b""}
    fetch_as_released(ignore_patterns="merges.txt")
    with pytest.raises(ValueError, match=r"lacks merges\.txt"):
        score(local_files_only=True)


@pytest.mark.usefixtures("any_hub_version")
def test_only_an_uncased_vocabulary_is_used_offline_without_its_settings(hub):
    hub.files["tokenizer.json"] = hub.files.pop("vocab.txt")  # it is never read
    fetch_as_released(ignore_patterns=LOST)
    with pytest.raises(ValueError, match=f"lacks {LOST}"):
        score(local_files_only=True)


def test_cache_dir_and_local_files_only(hub, expected, cache, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    with pytest.raises(ValueError, match=r"not in the cache.*local_files_only"):
        score(cache_dir=elsewhere, local_files_only=True)
    assert hub.requests == []
    state = random.getstate()
    assert_close(score(cache_dir=elsewhere), expected)
    assert random.getstate() == state and not cache.exists()
    assert_close(score(cache_dir=elsewhere, local_files_only=True), expected)


def test_transformers_cache_is_used_where_transformers_reads_it(hub, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", str(tmp_path / "theirs"))
    first = score()
    assert not cache.exists()
    shutil.move(tmp_path / "theirs", cache)  # where 0.1.0 put it all the same
    assert_close(score(local_files_only=True), first)


def test_a_gated_model_takes_a_token_that_is_never_shown_or_stored(hub, expected, caplog):
    hub.is_gated = True
    caplog.set_level(logging.DEBUG, "torchbertscore")
    with pytest.raises(ValueError, match=r"is gated; accept its terms.*token="):
        score()
    for wrong in (f"{TOKEN}2", f"{TOKEN}\n2"):
        with pytest.raises(ValueError) as caught:
            score(token=wrong)
        assert TOKEN not in "".join(traceback.format_exception(caught.value))
    metric = BERTScore(NAME, num_layers=1, token=f"{TOKEN}\n")  # as read from a file
    scores = metric.scorer.score(*TEXTS)
    assert_close(scores, expected)
    things = [metric, metric.scorer, metric.settings, scores, metric.state_dict()]
    assert TOKEN not in f"{things} {scores.signature} {caplog.text}"
    assert TOKEN.encode() not in pickle.dumps(things)


def test_errors_name_the_cause_and_the_remedy(hub, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="does not know it; check its spelling"):
        Scorer("lab/other")
    with pytest.raises(ValueError, match=r"'v9'.*no such revision"):
        score(revision="v9")

    def read_only(path, *arguments, **options):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr("os.mkdir", read_only)
    with pytest.raises(ValueError, match=r"cannot be written \(Read-only.*cache_dir="):
        score()


def test_a_cut_file_in_the_cache_is_fetched_again_once_deleted(hub, expected, cache):
    Scorer(NAME, num_layers=1)
    blob = next(cache.glob("*/snapshots/*/model.safetensors")).resolve()
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:5000])
    with pytest.raises(ValueError, match=f"{blob} is cut short.*delete it"):
        score()
    blob.unlink()
    assert_close(score(), expected)
