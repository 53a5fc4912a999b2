"""What this process may use of the machine."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def memory() -> int:
    """The bytes of physical memory, or the limit of the process's container if that is lower."""
    import psutil

    return min([psutil.virtual_memory().total, *_limits()])


def threads(wanted: int | None) -> int:
    """`wanted`, or fewer if affinity and container quotas leave this process fewer CPUs."""
    import joblib

    return min(joblib.cpu_count(), wanted or 2**31)


def _limits() -> Iterator[int]:
    """Those of the process's control group and of the groups above it, in versions 1 and 2."""
    groups = {Path()}
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                group = Path(name.lstrip("/"))
                groups |= {group, *group.parents}
    for group in groups:
        for path in (
            _GROUPS / group / "memory.max",
            _GROUPS / "memory" / group / "memory.limit_in_bytes",
        ):
            # A group without a limit says "max".
            with suppress(OSError, ValueError):
                yield int(path.read_text())
