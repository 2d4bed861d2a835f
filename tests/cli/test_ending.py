"""How the process ends while threads outside Python are still at work."""

import subprocess
import sys

import pytest

from tests.broker import free_port

# The request times out while the process lingers in C's exit handlers, as it does in a large
# library's destructors. librdkafka then hands the error to Python from a thread of its own.
UNANSWERED = """
import ctypes, sys, threading, time
from confluent_kafka.admin import AdminClient
from streamer.cli import main

def ask():
    admin = AdminClient({"bootstrap.servers": "127.0.0.1:%d", "log_level": 0})
    answer = admin.describe_cluster(request_timeout=1)
    asked.set()
    answer.exception()

asked = threading.Event()
threading.Thread(target=ask, daemon=True).start()
asked.wait()
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(3), None)
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's exit handlers")
@pytest.mark.parametrize(("flag", "code", "said"), [("--version", 0, "lob-"), ("--no", 2, "error")])
def test_a_request_to_kafka_is_unanswered_at_the_end(flag, code, said):
    command = [sys.executable, "-c", UNANSWERED % free_port(), flag]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == code
    assert (done.stdout + done.stderr).startswith(said)
