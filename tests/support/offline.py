"""Runs a command in a network namespace that has only loopback, and counts its attempts to reach anything else."""

import fcntl
import socket
import struct
import subprocess
import sys
from pathlib import Path

PREFIX = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41


def is_possible():
    try:
        return subprocess.run([*PREFIX, "/dev/null", "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def unroutable():
    """The kernel counts each connection and datagram that had no route."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6")
    counts = dict(line.split() for line in six.read_text().splitlines()) if six.exists() else {}
    return int(values[names.index("OutNoRoutes")]) + int(counts.get("Ip6OutNoRoutes", 0))


if __name__ == "__main__":
    report, *command = sys.argv[1:]
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
    status = subprocess.run(command).returncode
    Path(report).write_text(str(unroutable()))
    sys.exit(status)
