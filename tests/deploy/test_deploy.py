"""What can be run of deploy/ without a container engine."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
import uuid
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml

from streamer import settings
from tests import broker as kafka
from tests.daemons import Daemon, streamer, wait_for
from tests.evaluation.stores import DEPLOY, ROOT, held_open
from tests.manual import text_of
from tests.shared_data import lacking, program

pytestmark = pytest.mark.slow

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_SETTINGS = dict(re.findall(r"\b(STREAMER_\w+)=(\S+)", DOCKERFILE))
PORT = int(IMAGE_SETTINGS["STREAMER_LISTEN"].rpartition(":")[2])
BIN = Path(sys.executable).parent


def compose(**variables):
    command = [
        program("docker-compose"),
        "-f",
        DEPLOY / "compose.yaml",
        "config",
        "--format",
        "json",
    ]
    env = os.environ | dict.fromkeys(("FEED", "FEED_FLAGS", "STREAMER_TOKEN"), "") | variables
    return json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)[
        "services"
    ]


def on_host(service, text):
    """The text with the paths that are bound into the service replaced by their sources."""
    for volume in service["volumes"]:
        if volume["type"] == "bind" and f"{text}/".startswith(f"{volume['target']}/"):
            return volume["source"] + text.removeprefix(volume["target"])
    return text


class Stack:
    """Runs a service's command with its settings. Only addresses and mounted paths differ."""

    def __init__(self, folder, brokers):
        self.folder, self.port, name = folder, kafka.free_port(), uuid.uuid4().hex
        self.own = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(folder),
            "STREAMER_BROKERS": brokers,
            "STREAMER_LISTEN": f"127.0.0.1:{self.port}",
            "STREAMER_URL": f"http://127.0.0.1:{self.port}",
            **{f"STREAMER_{each}": f"{name}-{each}" for each in ("TOPIC", "GROUP", "OUTPUT_TOPIC")},
        }

    def environment(self, service):
        given = (IMAGE_SETTINGS | service["environment"]).items()
        return {
            name: on_host(service, re.sub("^/data", str(self.folder), value))
            for name, value in given
        } | self.own

    @contextmanager
    def running(self, service):
        command = [
            on_host(service, word)
            for word in (*service["entrypoint"], *(service.get("command") or ()))
        ]
        with subprocess.Popen(
            command, env=os.environ | self.environment(service), start_new_session=True
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def ask(self, path, token=None):
        return Daemon.ask(SimpleNamespace(url=self.own["STREAMER_URL"], token=token), path)


def test_the_stack_has_pinned_images_and_only_loopback_ports():
    services = compose()
    assert set(services) == {"kafka", "daemon", "feed", "prometheus", "grafana"}
    images = [each["image"] for each in services.values() if "build" not in each]
    assert all(
        re.search(r":v?\d+\.\d+\.\d+", image)
        for image in [*images, re.search(r"FROM (\S+)", DOCKERFILE)[1]]
    )
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {
        "127.0.0.1"
    }
    assert services["kafka"]["image"] == f"apache/kafka:{kafka.VERSION}"


def test_the_services_find_one_another_and_their_files():
    services = compose()
    daemon, grafana = services["daemon"], services["grafana"]

    def read(service, path):
        return yaml.safe_load(Path(on_host(service, path)).read_text())

    advertised = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert f"//{daemon['environment']['STREAMER_BROKERS']}," in advertised
    assert (
        daemon["environment"]["STREAMER_TOPIC"] == services["feed"]["environment"]["STREAMER_TOPIC"]
    )
    (job,) = read(services["prometheus"], "/etc/prometheus/prometheus.yml")["scrape_configs"]
    assert (
        job["static_configs"] == [{"targets": [f"daemon:{PORT}"]}]
        and daemon["ports"][0]["target"] == PORT
    )
    (source,) = read(grafana, "/etc/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = read(grafana, "/etc/grafana/provisioning/dashboards/lob-streamer.yml")[
        "providers"
    ]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"] and read(grafana, str(home))["panels"]


def test_kafka_accepts_the_stacks_settings(tmp_path):
    if reason := kafka.missing():
        lacking(reason)
    given = compose()["kafka"]["environment"] | {"KAFKA_LOG_DIRS": tmp_path / "log"}
    lines = (
        f"{name.removeprefix('KAFKA_').lower().replace('_', '.')}={value}\n"
        for name, value in given.items()
    )
    (config := tmp_path / "server.properties").write_text("".join(lines))
    subprocess.run(
        kafka.java("kafka.tools.StorageTool", "format", "-t", "A" * 21 + "Q", "-c", config),
        check=True,
    )
    assert (tmp_path / "log/meta.properties").exists()


def test_the_stacks_daemon_serves_both_kinds_of_feed_behind_its_own_token(tmp_path, brokers):
    (books := tmp_path / "my books").mkdir()
    held_open(books / "mine.parquet", ["MINE"], 500)
    stack, services = Stack(tmp_path, brokers), compose()
    with stack.running(services["daemon"]) as daemon, stack.running(services["feed"]):
        wait_for(lambda: daemon.poll() is not None or stack.ask("/readyz")[0] == 200)
        secret = tmp_path / "token.toml"
        token = tomllib.loads(secret.read_text())["token"]
        assert len(token) == 32 and secret.stat().st_mode & 0o077 == 0
        assert [stack.ask(path)[0] for path in ("/metrics", "/healthz", "/v1/status")] == [
            200,
            200,
            401,
        ]
        with stack.running(compose(FEED=str(books), FEED_FLAGS="--speed 1000000")["feed"]) as feed:
            assert feed.wait(90) == 0

        def scored():
            return {
                each["symbol"]
                for each in stack.ask("/v1/status", token)[1]["symbols"]
                if each["scored"]
            }

        wait_for(lambda: scored() == {"MINE", "SIM-1", "SIM-2", "SIM-3"})
        assert any(each["trades"] for each in stack.ask("/v1/status", token)[1]["symbols"])
        assert "MINE" in streamer("status", env=stack.environment(services["daemon"])).stdout
        health = json.loads(re.search(r"^ +CMD (.*)", DOCKERFILE, re.M)[1])
        subprocess.run(health, env=os.environ | stack.own, check=True)
        daemon.terminate()
        assert daemon.wait(60) == 0


def test_the_image_is_built_from_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
        project["project"]["readme"],
    }
    needed |= {"constraints.txt", "deploy/install.py"}
    assert needed < set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    extras = re.search(r"deploy/install.py \S+ --extras (\S+)", DOCKERFILE)[1].split(",")
    assert "s3" in extras  # the manifests name a store there
    assert set(extras) < set(project["project"]["optional-dependencies"])


@pytest.fixture(scope="module")
def manifests():
    """What `kubectl apply -k` would send, by kind."""
    built = subprocess.check_output([program("kubectl"), "kustomize", DEPLOY / "kubernetes"])
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(built)}


def test_the_manifests_fit_the_schema_of_kubernetes(manifests):
    assert set(manifests) == {"ConfigMap", "Deployment", "PodDisruptionBudget", "Service"}
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.35", strict=True)


def test_the_manifests_fit_the_image_and_the_settings(manifests, monkeypatch):
    template = manifests["Deployment"]["spec"]["template"]
    pod = template["spec"]
    (container,) = pod["containers"]
    assert manifests["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert manifests["Service"]["spec"]["publishNotReadyAddresses"]  # the page, in an outage
    assert pod["enableServiceLinks"] is False
    assert f"USER {pod['securityContext']['runAsUser']}:" in DOCKERFILE
    assert container["ports"][0]["containerPort"] == PORT
    kinds = ("startup", "liveness", "readiness")
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in kinds]
    assert probes == ["/healthz", "/healthz", "/readyz"]
    for name, value in (IMAGE_SETTINGS | manifests["ConfigMap"]["data"]).items():
        monkeypatch.setenv(name, value)
    assert settings.load(settings.Settings, None, {}).store == "s3://your-bucket/lob-streamer"
    assert all("emptyDir" in volume for volume in pod["volumes"])
    writable = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert re.search(r"XDG_CACHE_HOME=(\S+)", DOCKERFILE)[1] in writable


def test_both_ways_of_scraping_the_pods_give_the_job_that_the_alerts_expect(manifests):
    labels = manifests["Deployment"]["spec"]["template"]["metadata"]["labels"]
    monitor = yaml.safe_load((DEPLOY / "kubernetes/pod-monitor.yaml").read_text())["spec"]
    assert monitor["selector"]["matchLabels"] == labels
    plain = DEPLOY / "kubernetes/prometheus.yml"
    (job,) = yaml.safe_load(plain.read_text())["scrape_configs"]
    alerts = (DEPLOY / "prometheus/alerts.yml").read_text()
    (expected,) = set(re.findall(r'up\{job=~?"(.+?)"', alerts))
    assert re.fullmatch(expected, labels[monitor["jobLabel"]])
    assert re.fullmatch(expected, job["job_name"])


@pytest.mark.skipif(sys.platform != "linux", reason="systemd runs on Linux only")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (
        (DEPLOY / "systemd/lob-streamer.service")
        .read_text()
        .replace("/opt/lob-streamer/bin", str(BIN))
    )
    (tmp_path / "lob-streamer.service").write_text(unit)
    command = [program("systemd-analyze"), "verify", tmp_path / "lob-streamer.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "lob-streamer" not in done.stderr, done.stderr
    _, *arguments = shlex.split(re.search("ExecStart=(.*)", unit)[1].replace("%d", "."))
    recipe = re.search(r"\.toml <<END\n(.*?)END", text_of("docs/deploying.md"), re.DOTALL)[1]
    writable = re.search("StateDirectory=(.*)", unit)[1]
    assert tomllib.loads(recipe)["store"] == f"/var/lib/{writable}"
    assert "token" in tomllib.loads(recipe)
    python = re.search(r"(\S+) deploy/install.py /opt/", text_of("docs/deploying.md"))[1]
    assert python.startswith("/usr/")  # one from the PATH may be in a home, which the unit hides
    assert not re.search("--store|STREAMER_", unit)  # either would silently beat the file
    (tmp_path / "streamer.toml").write_text('topic = "books"')
    assert (
        "the setting brokers is missing" in streamer(*arguments, check=False, cwd=tmp_path).stderr
    )
