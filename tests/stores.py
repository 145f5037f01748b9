"""Real object stores on loopback, and a proxy that puts faults between them and a run."""

import contextlib
import http.client
import json
import os
import random
import re
import socket
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import obstore
from helpers import program
from obstore.store import S3Store

BUCKET, KEY, SECRET = "bucket", "test-key-id", "test-secret-9f2c41d7"


def variables(port):
    """Keys and an endpoint. Without keys, the library would ask the cloud's metadata address."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
    }


class Server:
    """A running store, as a user's own client sees it."""

    def __init__(self, port):
        self.port, self.variables = port, variables(port)
        self.client = S3Store(
            BUCKET,
            endpoint=f"http://127.0.0.1:{port}",
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def objects(self, url):
        """The ETag of each object below a URL, by its relative name."""
        prefix = _key(url)
        listed = obstore.list(self.client, prefix).collect()
        return {meta["path"].removeprefix(f"{prefix}/"): meta["e_tag"] for meta in listed}

    def read(self, url):
        return bytes(obstore.get(self.client, _key(url)).bytes())

    def write(self, url, content):
        obstore.put(self.client, _key(url), content)

    def delete(self, url):
        obstore.delete(self.client, _key(url))

    def upload(self, path, url):
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            self.write(url if file == path else f"{url}/{file.relative_to(path)}", file)
        return url

    def download(self, url, folder):
        for name in self.objects(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{url}/{name}"))
        return folder


def newest_step(names):
    """The step of the newest checkpoint that has its marker among a run's objects, or 0."""
    found = (re.fullmatch(r"checkpoints/step-(\d+)/checkpoint\.json", name) for name in names)
    return max((int(match[1]) for match in found if match), default=0)


def _key(url):
    return url.removeprefix(f"s3://{BUCKET}/").rstrip("/")


@contextlib.contextmanager
def _running(line, folder, port, prepare=lambda: None):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(line, cwd=folder, env=clean, stdout=log, stderr=log)
    try:
        server, deadline = Server(port), time.monotonic() + 120
        while True:
            try:
                prepare()
                server.write(f"s3://{BUCKET}/ready", b"ready")
                break
            except (OSError, obstore.exceptions.BaseError):
                is_hopeless = process.poll() is not None or time.monotonic() > deadline
                assert not is_hopeless, (folder / "log").read_text()[-3000:]
                time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()


def _free_ports():
    """Ports below those that connections take for themselves, since these are bound only later."""
    for port in random.SystemRandom().sample(range(10_000, 29_000), 100):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def seaweedfs(folder):
    """A store with conditional writes."""
    free = _free_ports()
    ports = {name: next(free) for name in ("master", "volume", "filer", "s3")}
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    line = [program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    line += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=2000"]
    line += ["-volume.max=30", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.iam=false"]
    line += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    for name, port in ports.items():
        line += [f"-{name}.port={port}", f"-{name}.port.grpc={next(free)}"]

    def make_bucket():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        # The server makes no volume in its first 15 s, which would hold up a test's writes.
        grow = f"http://127.0.0.1:{ports['master']}/vol/grow?collection={BUCKET}&count=7"
        bucket = f"http://127.0.0.1:{ports['filer']}/buckets/{BUCKET}/"
        socket.create_connection(("127.0.0.1", ports["s3"])).close()
        direct.open(grow, timeout=30).close()
        with contextlib.suppress(urllib.error.HTTPError):
            direct.open(urllib.request.Request(bucket, method="POST"), timeout=30).close()

    return _running(line, folder, ports["s3"], make_bucket)


def rclone(folder):
    """A store that takes conditional writes, and ignores their conditions."""
    (folder / "root" / BUCKET).mkdir(parents=True)
    port = next(_free_ports())
    line = [program("rclone"), "serve", "s3", "root", f"--addr=127.0.0.1:{port}", "--config="]
    return _running([*line, f"--auth-key={KEY},{SECRET}"], folder, port)


class Proxy:
    """Passes requests on to a server, except as `fault(method, path)` says.

    That returns None, or `fail` (status 503), `stall` (no answer), `cut` (the connection closes
    half way through), or `lose` (the request takes effect, and its answer is lost). It may also
    block, to hold a request back.
    """

    def __init__(self, server):
        self.fault, self.requests = lambda method, path: None, []
        proxy, self._closed = self, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def relay(self):
                with contextlib.suppress(OSError):
                    proxy._relay(self, server.port)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        self.variables = variables(self._server.server_port)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _relay(self, request, port):
        size = int(request.headers.get("Content-Length", 0))
        body = request.rfile.read(size)
        fault = self.fault(request.command, request.path)
        self.requests.append((request.command, request.path, size, fault))
        request.close_connection = fault is not None
        if fault == "stall":
            self._closed.wait(60)
        if fault == "fail":
            request.send_error(503)
        if fault in ("stall", "fail") or (fault == "cut" and size) or len(body) < size:
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
            upstream.request(request.command, request.path, body, dict(request.headers))
            answer = upstream.getresponse()
            content = answer.read()
        if fault == "lose":
            return
        request.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                request.send_header(name, value)
        if answer.getheader("Content-Length") is None:
            request.send_header("Content-Length", len(content))
        request.end_headers()
        request.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
