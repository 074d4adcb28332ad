"""A stand-in for S3 on loopback, with the few requests that s3fs makes for a run's folder."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec
import pytest


class Store(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.buckets = {"bucket": {}}
        self.has_conditional_writes = True
        self.before_put = lambda key: None  # lets a test put another writer in between


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url = urlsplit(self.path)
        name, _, key = unquote(url.path[1:]).partition("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT" and not key:
            self.server.buckets.setdefault(name, {})
            return self.reply(200)
        if (bucket := self.server.buckets.get(name)) is None:
            return self.fail(404, "NoSuchBucket")
        if not key:
            return self.reply(200, listing(bucket, dict(parse_qsl(url.query))))
        if self.command == "PUT":
            return self.put(bucket, key, body)
        if key not in bucket:
            return self.fail(404, "NoSuchKey")
        if self.command == "DELETE":
            del bucket[key]
        return self.reply(200, bucket.get(key, b""))

    do_GET = do_HEAD = do_PUT = do_DELETE = handle_any

    def put(self, bucket, key, body):
        self.server.before_put(key)
        if "If-None-Match" in self.headers and not self.server.has_conditional_writes:
            return self.fail(501, "NotImplemented")
        if "If-None-Match" in self.headers and key in bucket:
            return self.fail(412, "PreconditionFailed", "<Condition>If-None-Match</Condition>")
        bucket[key] = body
        return self.reply(200)

    def fail(self, status, code, more=""):
        error = f"<Error><Code>{code}</Code><Message>{code}</Message>{more}</Error>"
        self.reply(status, error.encode())

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"0"')
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def listing(bucket, query):
    prefix, parts = query.get("prefix", ""), set()
    for key in (key for key in bucket if key.startswith(prefix)):
        name, slash, _ = key[len(prefix) :].partition("/")
        if slash and "delimiter" in query:
            parts.add(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
        else:
            parts.add(f"<Contents><Key>{key}</Key><Size>{len(bucket[key])}</Size></Contents>")
    content = f"<KeyCount>{len(parts)}</KeyCount>{''.join(sorted(parts))}"
    return f"<ListBucketResult>{content}</ListBucketResult>".encode()


@contextmanager
def mock_s3():
    """Inside the block, every `s3://` URL leads to the store, with dummy credentials."""
    with Store() as store, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        options = {
            "key": "dummy",
            "secret": "dummy",
            "endpoint_url": f"http://127.0.0.1:{store.server_port}",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        patch.setitem(fsspec.config.conf, "s3", options)
        try:
            yield store
        finally:
            store.shutdown()
