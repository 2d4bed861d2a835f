"""Apache Kafka from Maven's jars. `python -m tests.broker [PORT]` runs one node until Ctrl-C."""

import fcntl
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

POM = Path(__file__).parent / "kafka_jars" / "pom.xml"
VERSION = re.search(r"kafka_2\.13</artifactId>\s*<version>(.+?)<", POM.read_text())[1]
JARS = (
    Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    / "lob-streamer"
    / f"kafka-{VERSION}"
)
USER = "desk"
PASSWORD = "correct-horse-battery"
CLUSTER_ID = "bG9iLXN0cmVhbWVyLXRlcw"
_PROTOCOLS = "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT"
_SECURITY = "org.apache.kafka.common.security"


def missing():
    """Why no broker can be started here, if none can."""
    for program in ("java", "mvn"):
        if not shutil.which(program) and (program == "java" or not (JARS / "complete").exists()):
            return f"needs {program} to start Apache Kafka"
    return None


def _own_ports():
    """This pytest worker's share of the ports, in turn. Two runs begin at different ones."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(12_000, 32_000)[worker % workers :: workers]
    first = secrets.randbelow(len(ports))
    return cycle([*ports[first:], *ports[:first]])


_PORTS = _own_ports()


def free_port():
    """A port that nothing takes before it is used.

    It lies below the range of outgoing connections, and no other test is given the same.
    """
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as listener:
            return listener.getsockname()[1]


@contextmanager
def frozen(process):
    """Suspends a process while the block runs."""
    process.send_signal(signal.SIGSTOP)
    try:
        with suppress(ChildProcessError):  # its threads run on for a moment after the signal
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def java(*arguments):
    JARS.mkdir(parents=True, exist_ok=True)
    with (JARS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (JARS / "complete").exists():
            fetch = [
                "mvn",
                "-q",
                "-B",
                "-f",
                POM,
                "dependency:copy-dependencies",
                f"-DoutputDirectory={JARS}",
            ]
            subprocess.run(fetch, check=True)
            (JARS / "complete").touch()
    options = ["-Xmx768m", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return ["java", *options, "-cp", f"{JARS}/*", *map(str, arguments)]


class Broker:
    """One node. With `secure`, a second listener speaks SASL_SSL, with SCRAM or OAUTHBEARER.

    A node of a cluster is given the addresses of all its `controllers`, and its own place among
    them. One in a network namespace is given its `host` there, and the `prefix` that enters it.
    """

    def __init__(
        self,
        folder,
        port=None,
        secure=False,
        quick_start=True,
        controllers=(),
        node=0,
        cluster_id=CLUSTER_ID,
        host="127.0.0.1",
        prefix=(),
    ):
        self.folder = Path(folder)
        self.host = host
        self.port = port or free_port()
        self.address = f"{host}:{self.port}"
        self.process = None
        self._prefix = prefix
        self._jit = ["-XX:+UseG1GC"]
        if quick_start:
            self._jit = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        controllers = controllers or [f"127.0.0.1:{free_port()}"]
        self._listeners = [f"PLAINTEXT://{self.address}"]
        settings = self._secure() if secure else {}
        self.proxy_address = f"127.0.0.1:{free_port()}"
        self._proxied_port = free_port()
        listeners = [*self._listeners, f"PROXIED://127.0.0.1:{self._proxied_port}"]
        advertised = [*self._listeners, f"PROXIED://{self.proxy_address}"]
        settings |= {
            "process.roles": "broker,controller",
            "node.id": node,
            "controller.quorum.voters": ",".join(
                f"{number}@{at}" for number, at in enumerate(controllers)
            ),
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join([*listeners, f"CONTROLLER://{controllers[node]}"]),
            "listener.security.protocol.map": _PROTOCOLS,
            "advertised.listeners": ",".join(advertised),
            "log.dirs": self.folder / "log",
            "default.replication.factor": len(controllers),
            "min.insync.replicas": len(controllers) // 2 + 1,
            "offsets.topic.replication.factor": len(controllers),
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "log.cleaner.backoff.ms": 500,
        }
        if not prefix:  # across a faulty network, Kafka keeps its own timers
            settings |= {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 500}
        self._config = self.folder / "server.properties"
        self._config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        scram = (
            ["--add-scram", f"SCRAM-SHA-256=[name={USER},password={PASSWORD}]"] if secure else []
        )
        arguments = ["format", "-t", cluster_id, "-c", self._config, *scram]
        subprocess.run(
            java(*self._jit, "kafka.tools.StorageTool", *arguments), check=True, capture_output=True
        )

    def _secure(self):
        """Kafka's own check of an OAUTHBEARER token takes any unsigned JWT that has not expired."""
        self.secure_address = f"127.0.0.1:{free_port()}"
        self.certificate = self.folder / "certificate.pem"
        self._listeners.append(f"SASL_SSL://{self.secure_address}")
        keys = ["-alias", "broker", "-keystore", self.folder / "keys.p12", "-storepass", "keystore"]
        name = [
            "-dname",
            "CN=localhost",
            "-ext",
            "SAN=ip:127.0.0.1,dns:localhost",
            "-ext",
            "BC=ca:true",
        ]
        subprocess.run(
            ["keytool", "-genkeypair", "-keyalg", "EC", *name, *keys],
            check=True,
            capture_output=True,
        )
        subprocess.run(
            ["keytool", "-exportcert", "-rfc", "-file", self.certificate, *keys],
            check=True,
            capture_output=True,
        )
        return {
            "ssl.keystore.location": self.folder / "keys.p12",
            "ssl.keystore.password": "keystore",
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,OAUTHBEARER",
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": (
                f"{_SECURITY}.scram.ScramLoginModule required;"
            ),
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
                f"{_SECURITY}.oauthbearer.OAuthBearerLoginModule required"
                ' unsecuredLoginStringClaim_sub="broker";'
            ),
        }

    def start(self):
        return self.launch().wait()

    def launch(self):
        with (self.folder / "broker.log").open("ab") as log:
            command = [*self._prefix, *java(*self._jit, "kafka.Kafka", self._config)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        return self

    def wait(self):
        deadline = time.monotonic() + 120
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(
                    f"Kafka did not start:\n{(self.folder / 'broker.log').read_text()[-2000:]}"
                )
            time.sleep(0.1)
        return self

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    def stop(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        self.process.wait()

    def frozen(self):
        """It keeps its connections and answers nothing, as behind a broken network."""
        return frozen(self.process)

    @contextmanager
    def slow_link(self, bytes_per_second):
        """A proxy at `proxy_address`, through which all answers together come no faster."""
        link = threading.Lock()

        def copy(source, sink, is_slow):
            with suppress(OSError), source:
                while content := source.recv(8192):
                    if is_slow:
                        with link:
                            time.sleep(len(content) / bytes_per_second)
                        time.sleep(0.001)  # so that the other connections get their turn
                    sink.sendall(content)
                sink.shutdown(socket.SHUT_RDWR)

        def accept(listener):
            with suppress(OSError):
                while True:
                    near = listener.accept()[0]
                    far = socket.create_connection(("127.0.0.1", self._proxied_port))
                    for ends in ((near, far, False), (far, near, True)):
                        threading.Thread(target=copy, args=ends, daemon=True).start()

        port = int(self.proxy_address.partition(":")[2])
        with socket.create_server(("127.0.0.1", port)) as listener:
            threading.Thread(target=accept, args=(listener,), daemon=True).start()
            try:
                yield self.proxy_address
            finally:
                listener.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Cluster:
    """Three nodes, each with a copy of every partition. `stop` and `start` take them in turn."""

    def __init__(self, folder, hosts=(("127.0.0.1", ()),) * 3):
        """`hosts` holds each node's address, and the prefix of commands that run there."""
        controllers = [f"{host}:{free_port()}" for host, _ in hosts]
        self.nodes = deque()
        for node, (host, prefix) in enumerate(hosts):
            (own := Path(folder) / f"node-{node}").mkdir()
            where = {"host": host, "prefix": prefix}
            self.nodes.append(Broker(own, controllers=controllers, node=node, **where))
        self.address = ",".join(node.address for node in self.nodes)

    def stop(self, number):
        self.nodes[0].stop(number)

    def start(self):
        self.nodes[0].start()
        self.nodes.rotate()

    def frozen(self):
        self.nodes.rotate()
        return self.nodes[0].frozen()

    def __enter__(self):
        for node in [node.launch() for node in self.nodes]:  # none is ready without a quorum
            node.wait()
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.stop()


if __name__ == "__main__":
    if reason := missing():
        sys.exit(f"error: {reason}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 9092
    with tempfile.TemporaryDirectory() as folder, Broker(folder, port, quick_start=False) as broker:
        advice = "Ctrl-C stops it and deletes its data."
        print(f"Apache Kafka {VERSION} listens on {broker.address}. {advice}", flush=True)
        try:
            broker.process.wait()
        except KeyboardInterrupt:
            print()
