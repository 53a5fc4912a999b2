import psutil
import pytest

from layerknn.core import process

UNLIMITED = str(2**63 - 4096)


@pytest.mark.parametrize(
    ("own", "limits", "expected"),
    [
        ("0::/", {"memory.max": "1000000\n"}, 10**6),
        ("0::/pod/app", {"pod/memory.max": "2000", "pod/app/memory.max": "max\n"}, 2000),
        ("0::/pod/app", {"other/memory.max": "2000", "pod/app/memory.max": "max"}, None),
        ("4:cpu:/a\n3:memory:/job", {"memory/job/memory.limit_in_bytes": "3000"}, 3000),
        ("3:memory:/docker/abc", {"memory/memory.limit_in_bytes": "4000"}, 4000),
        ("3:memory:/", {"memory/memory.limit_in_bytes": UNLIMITED}, None),
        (None, {}, None),
    ],
)
def test_memory_is_the_least_limit_that_applies(tmp_path, monkeypatch, own, limits, expected):
    for name, text in ({**limits, "own": own} if own else limits).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(process, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(process, "_GROUPS", tmp_path)
    assert process.memory() == (expected or psutil.virtual_memory().total)
