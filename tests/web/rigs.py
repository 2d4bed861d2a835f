"""What the tests of this folder watch: a daemon in their own process, and replicas on Kafka."""

import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from axe_playwright_python.sync_playwright import Axe

from replay.market.books import concat
from replay.simulator import START_NS, simulate
from streamer.web import server
from tests.broker import free_port
from tests.daemons import Daemon, wait_for
from tests.local import local
from tests.shared_data import lacking

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/operating.md").read_text(encoding="utf-8")
MARKUP = """<img src=x onerror="window.ran=1">&'\\#$"""
TOKEN = "5 € à la carte"
HORIZONS = ["100ms", "1s", "5s", "30s"]
HOUR_NS = 3_600 * 10**9
# Playwright adds --headless, a new profile, and --no-sandbox.
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or lacking(f"needs {name}")


def launch_browser(playwright):
    return playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


def assert_accessible(page, part=None):
    results = Axe().run(page, part, options={"resultTypes": ["violations"], "preload": False})
    assert results.violations_count == 0, results.generate_report()


def books(symbols, events, hour=0, **options):
    """Simulated books that begin so many hours after those of `hour=0`."""
    start_ns = START_NS + int(hour * HOUR_NS)
    return concat(list(simulate(symbols, events, start_ns=start_ns, **options)))


def as_header(token):
    """The token as urllib must be given it, to send its UTF-8 bytes."""
    return token and token.encode().decode("latin-1")


class InProcess(Daemon):
    """The HTTP server of a daemon that serves only when the test hands it books."""

    def __init__(self, replay, port, token):
        self.replay = replay
        self.daemon = replay.daemon
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.token = as_header(token)

    def output(self):
        return ""

    def status(self):
        return self.get("/v1/status")

    def serve(self, books):
        self.replay.serve(books)

    def settle(self):
        """Let it follow the policy, answer requests and commit."""
        self.replay.serve(books(["A"], 1)[:0])

    @contextmanager
    def working(self):
        """It settles again and again, as a daemon does by itself."""
        done = threading.Event()

        def work():
            while not done.wait(0.05):
                self.settle()

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@contextmanager
def in_process(path, trainer=None, host="127.0.0.1", **settings):
    with (
        local(path, trainer, **settings) as replay,
        server.bind(f"{host}:0") as listener,
        server.serving(replay.daemon, listener),
    ):
        yield InProcess(replay, listener.getsockname()[1], settings.get("token"))


@contextmanager
def feeding(topics, symbols, hour, rate=40):
    """Books and trades flow into the topic in real time, but not while the yielded lock is held."""
    done = threading.Event()
    gate = threading.Lock()

    def feed():
        start_ns = START_NS + hour * HOUR_NS
        batch = len(symbols) * rate // 4
        for part in simulate(symbols, None, start_ns=start_ns, rate=rate, batch=batch, trades=True):
            if done.wait(0.25):
                return
            with gate:
                topics.send(part)

    thread = threading.Thread(target=feed, daemon=True)
    thread.start()
    try:
        yield gate
    finally:
        done.set()
        thread.join(30)


@contextmanager
def tls_proxy(folder, ports):
    """nginx with TLS, which passes /desk/N/ on to the Nth port. Yields the URL of each."""
    port = free_port()
    certificate = ["-keyout", "key.pem", "-out", "certificate.pem", "-subj", "/CN=localhost"]
    curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subprocess.run(
        [program("openssl"), "req", "-x509", *curve, *certificate],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    locations = " ".join(
        f"location /desk/{number}/ {{ proxy_pass http://127.0.0.1:{target}/; }}"
        for number, target in enumerate(ports)
    )
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {temporary}
            server {{
                listen 127.0.0.1:{port} ssl;
                ssl_certificate certificate.pem; ssl_certificate_key key.pem;
                proxy_set_header Host status.desk.example; proxy_buffering off;
                {locations}
            }}
        }}""")
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]
    with subprocess.Popen(command) as process:
        try:
            wait_for((folder / "nginx.pid").exists)
            yield [f"https://127.0.0.1:{port}/desk/{number}" for number in range(len(ports))]
        finally:
            process.kill()
