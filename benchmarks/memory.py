"""Peak memory, on Linux."""

from pathlib import Path


def read_peak_gigabytes() -> float:
    """Of this program alone: the figure in `getrusage` starts from its parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1e6
