"""The memory that the cap on shared memory is a share of, read from made-up cgroup files."""

import pytest

from asyncdag._transport.settings import _usable_memory

MIB = 1 << 20


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"memory.max": 64 * MIB}, 64 * MIB),
        ("0::/pod/app", {"pod/memory.max": 32 * MIB, "pod/app/memory.max": "max"}, 32 * MIB),
        ("0::/pod/app", {"pod/memory.max": 32 * MIB, "pod/app/memory.max": 16 * MIB}, 16 * MIB),
        ("4:memory:/docker/1f\n1:cpu:/", {"memory/memory.limit_in_bytes": 48 * MIB}, 48 * MIB),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/", {"memory.max": "max"}, None),
    ],
    ids=["v2", "a parent's", "the least", "v1, mounted as the top", "v1 without a limit", "v2 without a limit"],
)
def test_the_least_limit_counts(tmp_path, cgroup, files, expected):
    for name, text in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    machine = _usable_memory(str(tmp_path / "no cgroups"))
    assert _usable_memory(str(tmp_path)) == (expected or machine) and machine > 64 * MIB
