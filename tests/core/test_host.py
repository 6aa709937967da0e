import pytest

from fusetune.system import host

V1, V2 = "3:cpuset:/\n2:cpu,cpuacct:/jobs/ours\n0::/", "0::/jobs/ours"


def v1(group, quota):
    folder = f"/sys/fs/cgroup/cpu{group}"
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V1, v1("", 150_000), 3),
        (V1, v1("", -1) | v1("/jobs/ours", 260_000), 5),
        (V1, v1("/jobs", 100_000) | v1("/jobs/ours", 400_000), 2),
        (V1, v1("", 10_000), 1),
        (V1, v1("", -1), 16),
        (V2, {"/sys/fs/cgroup/cpu.max": "400000 100000"}, 4),
        (V2, {"/sys/fs/cgroup/jobs/cpu.max": "600000 100000"}, 6),
        (V2, {"/sys/fs/cgroup/jobs/ours/cpu.max": "max 100000"}, 16),
    ],
)
def test_a_cpu_quota_limits_the_cores(monkeypatch, groups, files, cores):
    contents = files | {"/proc/self/cgroup": groups}
    monkeypatch.setattr(host, "_read", lambda path: contents.get(str(path)))
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(16)))
    assert host.physical_cores() == cores
