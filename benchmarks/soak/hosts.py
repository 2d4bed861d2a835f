"""Hosts in network namespaces of their own, on one bridge, with links that can be made faulty.

All of it lies inside a namespace that the soak has made for itself and that has no route out, so
the machine's own network is never touched. It needs root, iproute2, nftables, vde-switch and
vde-wirefilter.
"""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.daemons import wait_for

PROGRAMS = ("unshare", "nsenter", "ip", "nft", "vde_switch", "wirefilter")
_SUBNET = "10.77.0"


def _run(*command, stdin=None):
    subprocess.run(list(map(str, command)), input=stdin, text=True, check=True)


class Network(ExitStack):
    """The bridge, on which this process has the first address."""

    def __init__(self, folder):
        super().__init__()
        links = subprocess.run(["ip", "-o", "link", "show", "up"], capture_output=True, check=True)
        assert not links.stdout, "the soak must run in a new network namespace"
        self.folder = Path(folder)
        self._hosts = 0
        _run("ip", "link", "set", "lo", "up")
        _run("ip", "link", "add", "lan", "up", "type", "bridge")
        _run("ip", "address", "add", f"{_SUBNET}.1/24", "dev", "lan")

    def add_host(self):
        self._hosts += 1
        return Host(self, self._hosts + 1)

    def start(self, *command):
        """A program that lasts as long as the network. It ends early if its input does."""
        with (self.folder / "network.log").open("ab") as log:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process


class Host:
    def __init__(self, network, number):
        self.address = f"{_SUBNET}.{number}"
        self._network = network
        self._link = f"link{number}"
        self._delay_bridge = None
        holder = network.start("unshare", "--net", "cat")
        namespace = Path(f"/proc/{holder.pid}/ns/net")
        wait_for(lambda: namespace.readlink() != Path(f"/proc/{os.getpid()}/ns/net").readlink())
        self.prefix = ("nsenter", f"--net={namespace}")  # of a command that is to run there
        far_end = ("peer", "name", "eth0", "netns", holder.pid)
        _run("ip", "link", "add", self._link, "up", "master", "lan", "type", "veth", *far_end)
        _run(*self.prefix, "ip", "link", "set", "lo", "up")
        _run(*self.prefix, "ip", "link", "set", "eth0", "up")
        _run(*self.prefix, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")

    def cut_off(self, *others):
        addresses = ", ".join(other.address for other in others)
        return self._filtered(
            f"ip saddr {{ {addresses} }} drop", f"ip daddr {{ {addresses} }} drop"
        )

    def lossy(self, percent):
        rule = f"numgen random mod 100 < {percent} drop"
        return self._filtered(rule, rule)

    def slow(self, kilobytes_per_second):
        rule = f"limit rate over {kilobytes_per_second} kbytes/second drop"
        return self._filtered(rule, rule)

    @contextmanager
    def delayed(self):
        """100 ms each way, give or take 20. The link is moved onto a wire that delays."""
        self._delay_bridge = self._delay_bridge or self._lay_wire()
        _run("ip", "link", "set", self._link, "master", self._delay_bridge)
        try:
            yield
        finally:
            _run("ip", "link", "set", self._link, "master", "lan")

    def _lay_wire(self):
        bridge, near, far = (f"{self._link}{end}" for end in ("bridge", "near", "far"))
        _run("ip", "link", "add", bridge, "up", "type", "bridge")
        for tap, master in ((near, bridge), (far, "lan")):
            _run("ip", "tuntap", "add", tap, "mode", "tap")
            _run("ip", "link", "set", tap, "up", "master", master)
        hub = self._network.folder / bridge
        self._network.start("vde_switch", "--hub", "--tap", near, "--sock", hub)
        wait_for((hub / "ctl").exists)
        self._network.start("wirefilter", "-v", f"{hub}:tap://{far}", "-d", "100+20")
        return bridge

    @contextmanager
    def _filtered(self, incoming, outgoing):
        """Packets are dropped as they enter or leave the link, so the sender is told nothing."""
        chains = (
            f'chain from_host {{ type filter hook prerouting priority 0; iifname "{self._link}"'
            f" {outgoing}; }}\n"
            f'chain to_host {{ type filter hook postrouting priority 0; oifname "{self._link}"'
            f" {incoming}; }}\n"
        )
        _run("nft", "-f", "-", stdin=f"table bridge faults {{\n{chains}}}\n")
        try:
            yield
        finally:
            _run("nft", "delete", "table", "bridge", "faults")
