"""What shm makes of a machine, on made-up ones."""

import os
import subprocess
import sys

import pytest

from commbackend_shm import _core, _machine, _tuning


@pytest.fixture
def two_sockets(tmp_path):
    """128 threads, where n and n + 64 are one core; 8 L3 slices of 8 cores, on 2 NUMA nodes."""

    def cores(cpu, width):
        first = cpu % 64 // width * width
        return f"{first}-{first + width - 1},{first + 64}-{first + width + 63}"

    for cpu in range(64):
        files = {
            "topology/thread_siblings_list": f"{cpu},{cpu + 64}",
            f"node{cpu // 32}/cpulist": cores(cpu, 32),
            "cache/index2/level": "2",
            "cache/index2/size": "1024K",
            "cache/index3/level": "3",
            "cache/index3/size": "32768K",
            "cache/index3/shared_cpu_list": cores(cpu, 8),
        }
        for name, text in files.items():
            path = tmp_path / f"cpu{cpu}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")

    def settle(affinities, quota=None, **options):
        placements = [_machine.place({*cpus}, {*cpus}, quota, tmp_path) for cpus in affinities]
        return _tuning.settle(options, [None] * len(placements), placements)

    return settle


def test_a_huge_l3_cache_does_not_put_off_streaming(two_sockets, tmp_path):
    for size in tmp_path.glob("cpu*/cache/index3/size"):
        size.write_text("307200K\n")
    assert two_sockets([[0], [1]])[0]["stream"] == 16 << 20
    assert two_sockets([[0], [1]], stream=1 << 30)[0]["stream"] == 1 << 30


def test_pinned_ranks_are_grouped_by_slice_and_fit_in_128_mib(two_sockets):
    tuning, crowded = two_sockets([[rank, rank + 64] for rank in range(64)])
    assert tuning["domains"] == [rank // 8 * 8 for rank in range(64)]
    assert (tuning["stream"], tuning["threads"], crowded) == (4 << 20, 1, False)
    layout = _core.Tuning(**tuning | {"route": _core.Route.auto, "simd": "baseline"})
    assert 64 * layout.region_bytes(64) <= 128 << 20


def test_ranks_that_roam_have_no_domains_unless_they_are_made_up(two_sockets):
    assert two_sockets([range(128)] * 32)[0]["domains"] == []
    assert two_sockets([range(128)] * 5, domains=2)[0]["domains"] == [0, 0, 0, 1, 1]


def test_threads_and_spinning_follow_whole_cores_and_the_quota(two_sockets):
    affinities = [[*range(4 * r, 4 * r + 4), *range(4 * r + 64, 4 * r + 68)] for r in range(4)]
    settled = [two_sockets(affinities, quota) for quota in (None, (7, 16.0), (7, 3.0))]
    threads = [(tuning["threads"], crowded) for tuning, crowded in settled]
    assert threads == [(2, False), (1, False), (1, True)]


def test_a_machine_that_hides_its_caches(tmp_path):
    placement = _machine.place({3}, {3}, None, tmp_path)
    assert (placement["level2"], placement["domain"]) == (512 << 10, None)


@pytest.mark.parametrize(
    ("affinities", "shares"),
    [
        ([[0, 1], [0, 1]], [1, 1]),
        ([[0, 1]] * 4, [0.5] * 4),
        ([range(8), range(8, 16)], [8, 8]),
        ([[0], [0, 1, 2]], [0.5, 2.5]),
        ([range(3)] * 3, [1, 1, 1]),
    ],
)
def test_a_ranks_share_of_the_cores(affinities, shares):
    assert _machine.core_shares(affinities, [None] * len(shares)) == shares


@pytest.mark.slow
def test_its_threads_may_use_every_core_although_openmp_binds_the_caller():
    program = """
import os, pathlib, commbackend as cb
cb.init("shm").barrier(async_op=True).wait()
for task in pathlib.Path("/proc/self/task").iterdir():
    if (task / "comm").read_text().startswith("shm-"):
        print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(int(task.name))))
"""
    variables = os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    lines = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert lines.splitlines() == [f"1 {len(os.sched_getaffinity(0))}"] * 2
