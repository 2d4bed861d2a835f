"""An S3 server on loopback (SeaweedFS), and a proxy in front of it that misbehaves on request."""

import http.client
import json
import secrets
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.broker import free_port
from tests.shared_data import lacking

BUCKET = "stores"
ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
_PORTS = ("master.port", "volume.port", "filer.port")


def missing():
    """Why no S3 server can be started here, if none can."""
    return None if shutil.which("weed") else "needs SeaweedFS (`weed`, from conda-forge) for S3"


def environment(endpoint, access_key=ACCESS_KEY):
    """All that a client needs, so that it looks for nothing elsewhere."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": access_key,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def new_location():
    return f"s3://{BUCKET}/{secrets.token_hex(4)}/store"


class Server:
    """SeaweedFS with one bucket.

    For a network namespace, `launcher` is the command that enters it and `host` its address there.
    Only the S3 ports listen on that; the server's other parts always keep to loopback.
    """

    def __init__(self, folder, host="127.0.0.1", launcher=()):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._ports = set()
        port = self._new_port()
        self.endpoint = f"http://{host}:{port}"
        self.environment = environment(self.endpoint)
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [{"name": "tests", "credentials": keys, "actions": ["Admin"]}]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        options = {name + kind: self._new_port() for name in _PORTS for kind in ("", ".grpc")} | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "s3": "true",
            "s3.ip.bind": host,
            "s3.port": port,
            "s3.port.grpc": self._new_port(),
            "s3.port.iceberg": 0,
            "s3.config": self.folder / "s3.json",
        }
        self._command = [*launcher, "weed", "server", *(f"-{k}={v}" for k, v in options.items())]

    def __enter__(self):
        with (self.folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, cwd=self.folder)
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for port in self._ports:  # it makes a socket for each, always in this folder
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)

    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=Config(retries={"total_max_attempts": 1})
        )

    def _new_port(self):
        while (port := free_port()) in self._ports:
            pass
        self._ports.add(port)
        return port

    def _wait_until_ready(self):
        from botocore.exceptions import BotoCoreError, ClientError

        client = self.client()
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                if not client.list_buckets().get("Buckets"):
                    client.create_bucket(Bucket=BUCKET)
                # After its first write, a new server holds the next ones up for some 15 s.
                for number in range(5):
                    client.put_object(Bucket=BUCKET, Key=f"ready-{number}", Body=b"yes")
                return
            time.sleep(0.2)
        raise RuntimeError(f"SeaweedFS did not start; see {self.folder / 'weed.log'}")


class Proxy(ThreadingHTTPServer):
    """Passes requests on to a server and records them.

    Set `fault` to a function of the request and of `forward`. It returns the status, headers and
    body to answer with, as `forward()` does, or None to hang up without an answer. After a body
    that is `Cut`, it hangs up halfway.
    """

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream = urlsplit(server.endpoint).netloc
        self.environment = environment(f"http://127.0.0.1:{self.server_port}")
        self.requests = []  # (method, path)
        self.fault = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault
        answer = fault(self, self.forward) if fault else self.forward()
        if answer is None:
            self.close_connection = True
            return
        status, headers, body = answer
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if isinstance(body, Cut):
            body = body[: len(body) // 2]
            self.close_connection = True
        self.wfile.write(body)

    do_PUT = do_DELETE = do_GET

    def forward(self):
        connection = http.client.HTTPConnection(self.server.upstream)
        connection.request(self.command, self.path, self.body, dict(self.headers))
        response = connection.getresponse()
        headers = {name: value for name, value in response.getheaders() if "Transfer" not in name}
        answer = response.status, headers, response.read()
        connection.close()
        return answer

    def log_message(self, *_):
        pass


class Cut(bytes):
    """A body of which only the first half arrives."""


def error(status, code, message=""):
    """An answer as S3 gives it."""
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if reason := missing():
        lacking(reason)
    with Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A proxy to the server, at which this process and its children find S3."""
    with Proxy(s3_server) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy
