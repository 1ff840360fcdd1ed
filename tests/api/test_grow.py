"""New processes join a running world."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from waiting import once_blocked

import commbackend as cb


def names():
    """Each rank's number under the launcher, gathered through torch.distributed."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, int(os.environ["RANK"]))
    return gathered


@pytest.mark.parametrize(
    "start", ["shm", "ucx", pytest.param("gloo", marks=pytest.mark.slow), "torch"]
)
def test_a_replacement_takes_the_place_of_rank_0(processes, start):
    def process():
        name = int(os.environ["RANK"])
        if name == 3:
            world = cb.join(timeout=30)
        else:
            place = {"rank": name, "world_size": 3}
            if start == "torch":
                dist.init_process_group("commbackend", **place)
            else:
                cb.init(start, **place)
            if name == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(cb.PeerError):
                cb.barrier()
            cb.shrink()
            old_group = cb.new_group()
            world = cb.grow(3)
            with pytest.raises(cb.CommError, match="replaced by grow"):
                old_group.barrier()
        assert world is cb.get_world_group() is cb.grow(3)
        cb.new_group().all_reduce(total := torch.tensor(world.rank + 1))
        return world.get_backend(), world.rank, total.item(), names()

    outcomes = processes(process, 4, wait_for=[1, 2, 3])[1:]
    backend = "shm" if start == "torch" else start
    assert [o.value or o.traceback for o in outcomes] == [
        (backend, rank, 6, [1, 2, 3]) for rank in range(3)
    ]


def test_it_admits_those_that_came_and_no_more_than_fit(processes):
    def process():
        if os.environ["RANK"] != "0":
            cb.join(timeout=30)
        else:
            world = cb.init("shm", rank=0, world_size=1, store=job_store())
            for size, error in ((0, ValueError), ("2", TypeError)):
                with pytest.raises(error, match="grow: "):
                    cb.grow(size)
            time.sleep(0.1)  # both are waiting
            assert cb.grow(2).size == 2
            assert world is not cb.get_world_group()
        while cb.get_world_size() < 3:
            cb.grow(5, timeout=0.05)
        world = cb.get_world_group()
        assert cb.grow(5, timeout=0.05) is world
        return sorted(names())

    def job_store():
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

    assert [o.value or o.traceback for o in processes(process, 3)] == [[0, 1, 2]] * 3


def test_join_without_a_job_says_so(tmp_path):
    with pytest.raises(cb.CommTimeoutError, match="no job called grow"):
        cb.join(f"file://{tmp_path}/store", timeout=0.01)


def test_a_death_while_waiting_for_newcomers_is_named(processes):
    def process():
        cb.init("shm", timeout="1h")
        if cb.get_rank() == 1:
            once_blocked(cb.get_world_group(), os.kill, os.getpid(), signal.SIGKILL)
        with pytest.raises(cb.PeerError, match="rank 1"):
            cb.grow(3)
        return cb.shrink().size

    assert processes(process, 2, wait_for=[0])[0].value == 1


@pytest.mark.slow
def test_a_newcomer_that_dies_in_its_seat_is_passed_over(processes, tmp_path):
    def process():
        name = int(os.environ["RANK"])
        if name < 2:
            cb.init("shm", rank=name, world_size=2)
            cb.grow(4)
            return sorted(names())
        if name == 2:

            def die():
                (tmp_path / "dead").touch()
                os.kill(os.getpid(), signal.SIGKILL)

            threading.Timer(1, die).start()
        while name > 2 and not (tmp_path / "dead").exists():
            time.sleep(0.01)
        time.sleep(0.5 * (name == 4))
        cb.join(timeout=50)
        return sorted(names())

    outcomes = processes(process, 5, wait_for=[0, 1, 3, 4])
    assert [outcomes[r].value or outcomes[r].traceback for r in (0, 1, 3, 4)] == [[0, 1, 3, 4]] * 4
