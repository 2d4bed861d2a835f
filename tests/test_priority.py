import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from streamer.priority import SLICE_NS, give_way

SCHED = Path("/proc/thread-self/sched")
KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def slice_and_priority():
    return int(re.search(r"se\.slice\s*:\s*(\d+)", SCHED.read_text())[1]), os.nice(0)


@pytest.mark.skipif(not SCHED.exists() or KERNEL < (6, 12), reason="needs Linux 6.12")
def test_a_thread_that_gives_way_has_a_longer_slice_than_others_and_keeps_its_priority():
    with ThreadPoolExecutor(1) as thread:
        lowered = thread.submit(os.nice, 1).result()
        thread.submit(give_way).result()
        assert thread.submit(slice_and_priority).result() == (SLICE_NS, lowered)
    assert slice_and_priority()[0] < SLICE_NS
