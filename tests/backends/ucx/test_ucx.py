"""What is particular to ucx. tests/backends/test_native_failures.py has what it shares with shm."""

import contextlib
import ctypes
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
from failures import error_of

import commbackend as cb


def values(outcomes):
    assert not [outcome.traceback for outcome in outcomes if outcome.error]
    return [outcome.value for outcome in outcomes]


def tcp_sockets(listening=True):
    """The local addresses of this process's listening TCP sockets, or of its connected ones."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                with socket.socket(fileno=os.dup(fd)) as each:
                    listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if each.family != socket.AF_UNIX and bool(listens) == listening:
                        found.append(each.getsockname())
    return found


def total(group, count=1):
    tensor = torch.ones(count)
    group.all_reduce(tensor)
    return tensor.unique().tolist()


@pytest.mark.parametrize("size", [2, 5])
def test_the_bits_are_those_of_shm(ranks, size):
    def rank(world):
        shm, differing = world.new_group(backend="shm"), []
        generator = torch.Generator().manual_seed(world.rank)
        for dtype in (torch.float32, torch.bfloat16):
            for count in (3, 1500, 150_001):  # in the opening, in one piece, and in several
                data = torch.randn(size * count, generator=generator).to(dtype)
                results = []
                for group in (world, shm):
                    summed, averaged, part = data.clone(), data.clone(), data[:count].clone()
                    group.all_reduce(summed)
                    group.reduce(averaged, size - 1, cb.ReduceOp.AVG)
                    group.reduce_scatter_single(part, data)
                    results.append(torch.cat([summed, averaged, part]))
                differing += [] if torch.equal(*results) else [(dtype, count)]
        return differing

    assert ranks(rank, size, "ucx") == [[]] * size


def test_a_small_call_takes_few_frames_and_a_large_one_few_bytes(ranks):
    def rank(world):
        def sent_by(count):
            """The least of a few tries, since a rank that waits for long says so."""
            tries = []
            for _ in range(5):
                before = world._native.sent()
                assert total(world, count) == [5]
                tries.append([b - a for a, b in zip(before, world._native.sent(), strict=True)])
            return min(tries)

        return sent_by(2)[0], round(sent_by(1 << 19)[1] / (4 << 19), 1)

    assert ranks(rank, 5, "ucx") == [(3, 1.6)] * 5


def test_failures_in_a_group_whose_opening_has_several_rounds(processes):
    """In a group of seven, rank 3 waits for frames that only the late ranks can pass on."""

    def rank():
        world = cb.init("ucx")
        late, differing, aborted = world.new_group(), world.new_group(), world.new_group()
        found = {}
        world.barrier()
        if world.rank in (0, 3):
            late.do_set_timeout(1.5)
            found["late"] = error_of(lambda group: group.barrier(), late).ranks
        # One call rides in the opening, and the others are streamed.
        count = 4 if world.rank == 5 else 300_000
        error = error_of(lambda group: total(group, count), differing)
        found["differing"] = type(error), len(str(error).splitlines())
        if world.rank == 6:
            aborted.abort()
        found["aborted"] = error_of(lambda group: group.recv(torch.ones(1)), aborted).ranks
        return found

    for number, found in enumerate(values(processes(rank, 7))):
        late = {"late": (1, 2, 4, 5, 6)} if number in (0, 3) else {}
        assert found == {**late, "differing": (cb.MismatchError, 8), "aborted": (6,)}


def test_a_rank_that_is_stopped_in_a_large_call_spares_the_other_groups(ranks):
    def rank(world):
        group, pids = world.new_group(), [None] * 2
        world.all_gather_object(pids, os.getpid())
        group.do_set_timeout(0.5)
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            return total(world)
        # More than the sockets hold, and freed while the rest of it has yet to leave.
        error = error_of(lambda group: total(group, 8 << 20), group)
        assert (type(error), error.ranks) == (cb.CommTimeoutError, (1,))
        os.kill(pids[1], signal.SIGCONT)
        return total(world)

    assert ranks(rank, 2, "ucx") == [[2]] * 2


def test_a_late_receiver_stages_little_and_a_waiting_rank_sleeps(ranks):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def rank(world):
        messages, large = torch.full((200, 1 << 16), 1.0 + world.rank), torch.ones(16 << 20)
        assert total(world, 1 << 20) == [2]
        memory, processor = resident_bytes(), time.process_time()
        if world.rank == 0:
            works = [world.isend(message, 1) for message in messages]
            works.append(world.all_reduce(large, async_op=True))
            with pytest.raises(cb.CommTimeoutError):
                works[-1].wait(timeout=0.7)
            used = time.process_time() - processor < 0.3
        else:
            time.sleep(1)
            used = resident_bytes() - memory < 16 << 20
            works = [world.irecv(message, 0) for message in messages]
            works.append(world.all_reduce(large, async_op=True))
        for work in works:
            work.wait()
        return used, bool((messages == 1).all() and (large == 2).all())

    assert ranks(rank, 2, "ucx") == [(True, True)] * 2


def test_groups_share_one_port_on_loopback_which_ignores_junk(processes):
    def rank():
        world = cb.init("ucx")
        connections = len(tcp_sockets(listening=False))
        groups = [world.new_group() for _ in range(3)]
        assert len(tcp_sockets(listening=False)) <= connections
        (address,) = tcp_sockets()
        with socket.create_connection(address):  # a client that says nothing
            for junk in (b"G", b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(1 << 20)):
                with socket.create_connection(address) as link, contextlib.suppress(OSError):
                    link.sendall(junk)
                assert [total(group, 100_000) for group in groups] == [[2]] * 3
        cb.destroy_process_group()
        return address[0], tcp_sockets()

    assert values(processes(rank, 2)) == [("127.0.0.1", [])] * 2


def test_a_message_never_reaches_a_later_group(ranks):
    def rank(world):
        for value in (1.0, 2.0):
            group, tensor = world.new_group(), torch.tensor([value])
            if world.rank == 0:
                group.send(tensor, 1)
            elif value == 2:
                group.recv(tensor.zero_(), 0)
            world.barrier()
            group.destroy_process_group()
        return tensor.item()

    assert ranks(rank, 2, "ucx") == [2, 2]


def test_a_program_that_a_dead_rank_started_does_not_hide_its_death(processes):
    def rank():
        world = cb.init("ucx", timeout=40)
        if world.rank == 1:
            time.sleep(0.2)
            subprocess.Popen(["sleep", "5"], close_fds=False)
            os.kill(os.getpid(), signal.SIGKILL)
        started = time.monotonic()
        return error_of(total, world).ranks, time.monotonic() - started < 4

    assert processes(rank, 2, wait_for=[0])[0].value == ((1,), True)


def test_a_child_that_was_forked_from_an_open_group_says_why_it_has_no_ucx(ranks):
    def rank(world):
        if (child := os.fork()) == 0:
            os._exit("forked" not in type(world).unavailable_reason() or len(tcp_sockets()))
        return os.waitpid(child, 0)[1], total(world)

    assert ranks(rank, 2, "ucx") == [(0, [2])] * 2


def test_loading_it_changes_nothing_else(processes):
    def state():
        libc = ctypes.CDLL(None)

        def action(number):
            buffer = ctypes.create_string_buffer(256)
            libc.sigaction(number, None, buffer)
            return buffer.raw[:8]

        # UCX's hooks overwrite the start of these functions.
        code = [ctypes.string_at(getattr(libc, name), 16) for name in ("mmap", "munmap", "malloc")]
        return [action(number) for number in range(1, 32)], code, dict(os.environ)

    def rank():
        cb.init("shm")
        os.environ["UCX_TLS"] = "rc,sm"  # meant for an MPI
        before = state()
        assert total(cb.new_group(backend="ucx")) == [1]
        assert state() == before
        assert not ctypes.CDLL(None).dlopen(b"libucs.so.0", os.RTLD_NOLOAD | os.RTLD_NOW)
        return [line for line in Path("/proc/self/maps").read_text().split() if "/libuc" in line]

    (files,) = values(processes(rank, 1))
    assert {Path(file).name[:15] for file in files} == {"libcommbackend_"}


def test_it_works_beside_another_ucx_whose_symbols_are_global(processes):
    folder = Path(pytest.importorskip("libucx").__file__).with_name("lib")

    def rank():
        os.environ["UCX_MEM_EVENTS"] = "n"
        other = ctypes.CDLL(folder / "libucp.so.0", os.RTLD_GLOBAL)
        assert not hasattr(other, "commbackend_ucp_cleanup")
        ours = cb.init("ucx")
        # The loader now takes the other copy for the system's.
        theirs = ours.new_group(backend="ucx(library=system)")
        return total(ours, 300_000), total(theirs, 300_000), len(tcp_sockets())

    assert values(processes(rank, 2)) == [([2], [2], 2)] * 2


def test_options(processes):
    def rank():
        world = cb.init("shm")
        group = world.new_group(backend="UCX(interface = lo, ports = 21000 - 21999)")
        ((_, port),) = tcp_sockets()
        with socket.create_server(("127.0.0.1", 0)) as other:
            taken = f"ucx(ports={other.getsockname()[1]})"
            with pytest.raises(cb.CommError, match=r"ports? .*[0-9]{4}"):
                world.new_group(backend=taken)
        with pytest.raises(cb.ConfigError, match="bundled"):
            world.new_group(backend="ucx(library=mine)")
        return total(group), port // 1000

    assert values(processes(rank, 2)) == [([2], 21)] * 2
