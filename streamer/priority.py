"""Keeps long work, such as training or writing files, from delaying a prediction."""

import ctypes
import os
import platform
import struct

_SCHED_SETATTR = {("Linux", "x86_64"): 314, ("Linux", "aarch64"): 274}  # Python has no call for it
_ATTRIBUTES = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, slice, and two more
SLICE_NS = 10_000_000  # longer than any kernel's default


def give_way() -> None:
    """Let any thread that wakes up take the core from this one, and from those that it starts.

    Linux lets a running thread finish its time slice, however low its priority, and so a book would
    wait for milliseconds. Since 6.12 it makes an exception if the waking thread's slice is shorter.
    So this asks for a long one, which leaves the thread's share of the processor as it is.
    """
    if number := _SCHED_SETATTR.get((platform.system(), platform.machine())):
        policy = os.sched_getscheduler(0)
        attributes = _ATTRIBUTES.pack(_ATTRIBUTES.size, policy, 0, os.nice(0), 0, SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(number, 0, attributes, 0)  # a refusal only costs latency
