"""The `streamer` command, run as its users run it."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from tests.broker import free_port, frozen

STREAMER = [sys.executable, "-m", "streamer"]


def streamer(*arguments, check=True, env=None, cwd=None, timeout=600):
    done = subprocess.run(
        [*STREAMER, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=timeout,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def wait_for(condition, seconds=90, what=lambda: ""):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain. {what()}"
        time.sleep(0.1)
    return value


class Daemon:
    """`streamer run` or `replay`, listening on a free port. `prefix` is put before the command."""

    def __init__(self, arguments, log, token=None, host="127.0.0.1", env=None, prefix=()):
        self.port = free_port()
        self.log = Path(log)
        self.token = token
        self.url = f"http://{host if prefix else '127.0.0.1'}:{self.port}"
        command = [*prefix, *STREAMER, *map(str, arguments), "--listen", f"{host}:{self.port}"]
        env = (
            os.environ
            | {"PYTHONFAULTHANDLER": "1"}
            | (env or {})
            | ({"STREAMER_TOKEN": token} if token else {})
        )
        with self.log.open("ab") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=env)

    def ask(self, path, body=None, headers=None):
        """The status, and the answer as JSON or else as text. Status 0 if nothing answers."""
        sent = (
            {"Authorization": f"Bearer {self.token}"}
            if self.token and headers is None
            else headers or {}
        )
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, content, sent), timeout=60
            )
        except urllib.error.HTTPError as error:
            response = error
        except OSError:
            return 0, None
        with response:
            text = response.read().decode()
            is_json = "json" in response.headers["content-type"]
            return response.status, json.loads(text) if is_json else text

    def get(self, path):
        status, answer = self.ask(path)
        assert status == 200, (status, answer, self.output())
        return answer

    def wait_for(self, condition, seconds=90):
        def holds():
            assert self.process.poll() is None, self.output()
            return condition()

        return wait_for(holds, seconds, lambda: self.output()[-3000:])

    def ready(self, seconds=90):
        self.wait_for(lambda: self.ask("/readyz")[0] == 200, seconds)
        return self

    def symbols(self):
        status, answer = self.ask("/v1/status")
        return {each["symbol"]: each for each in answer["symbols"]} if status == 200 else {}

    def wait_for_events(self, events, seconds=90):
        self.wait_for(
            lambda: sum(each["events"] for each in self.symbols().values()) >= events, seconds
        )

    def finished(self, request, seconds=90):
        """The progress of a request, once it has its verdicts."""

        def progress():
            answer = self.get(f"/v1/adaptations/{request}")
            return answer if answer["state"] in ("done", "failed") else None

        return self.wait_for(progress, seconds)

    def command(self, *arguments, check=True):
        return streamer(
            *arguments, "--url", self.url, check=check, env={"STREAMER_TOKEN": self.token or ""}
        )

    def output(self):
        return self.log.read_text()

    def stop(self, number=signal.SIGTERM):
        """Stop it cleanly. If it hangs, the failure shows where."""
        self.process.send_signal(number)
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.send_signal(signal.SIGABRT)
        assert self.process.wait() == 0, self.output()
        assert "Traceback" not in self.output(), self.output()

    def frozen(self):
        return frozen(self.process)

    def refusal(self):
        """The one-line error with which it ends by itself."""
        assert self.process.wait(90) == 1, self.output()
        assert "Traceback" not in self.output(), self.output()
        return self.output().splitlines()[-1]

    def peak_mb(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1000

    def kill(self):
        self.process.kill()
        self.process.wait()


class Daemons:
    """Starts daemons on one store, and kills what is left of them."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.store = self.folder / "store"
        self.started = []

    def start(self, *arguments, store=None, **options):
        log = self.folder / f"daemon-{len(self.started)}.log"
        self.started.append(Daemon([*arguments, "--store", store or self.store], log, **options))
        return self.started[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self.started:
            daemon.kill()
