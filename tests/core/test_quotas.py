import pytest

from service.core.quotas import available_cores, memory_limit

QUOTA, PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8, None),
        ({QUOTA: "50000", PERIOD: "100000", "memory/memory.limit_in_bytes": "4096"}, 1, 4096),
        ({QUOTA: "-1", PERIOD: "100000"}, 8, None),
        ({}, 8, None),
    ],
)
def test_a_containers_limits_are_read(files, cores, memory, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (available_cores(tmp_path), memory_limit(tmp_path)) == (cores, memory)
