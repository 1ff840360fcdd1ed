"""Debug mode. A difference ends its group, so each case gets a new subgroup of one set of ranks."""

import os
import re
import warnings

import pytest
import torch

import commbackend as cb
from commbackend._group.backend import OPERATIONS


def ones(*shape, **options):
    return torch.ones(shape, **options)


def in_a_block(group, count):
    with group.coalescing_manager():
        for _ in range(count):
            group.all_reduce(ones(2))
        group.barrier()


def switched_off_on_rank_1(group, r):
    with warnings.catch_warnings(record=True):
        group.all_reduce_comm_off(r == 1)
    group.all_reduce(ones(2))


def from_two_lines(group, r):
    if r == 0:
        work = group.all_reduce(ones(2), async_op=True)
    else:
        work = group.all_reduce(ones(2), async_op=True)  # the second line
    work.wait()


def call(group, name, *arguments):
    return getattr(group, name)(*arguments)


# A call by the group and the rank, and what its error must say.
DIFFERENCES = {
    "op": (
        lambda g, r: call(g, *[("all_reduce", ones(2)), ("broadcast", ones(2), 0)][r]),
        r"in op\n  rank 0: all_reduce\(SUM, float32, shape \[2\]\) at .*test_debug.py:\d+\n"
        r"  rank 1: broadcast\(float32, shape \[2\], root 0\) at ",
    ),
    "an object collective": (
        lambda g, r: call(g, *[("barrier",), ("all_gather_object", [0, 0], 1)][r]),
        r"in op\n.*barrier.*\n.*all_gather_object",
    ),
    "size": (lambda g, r: g.all_reduce(ones(4 + 2 * r)), r"in shape\n.*\[4\].*\n.*\[6\]"),
    "shape": (lambda g, r: g.all_reduce(ones(2 + r, 3 - r)), r"\[2, 3\].*\n.*\[3, 2\]"),
    "dtype": (
        lambda g, r: g.broadcast(ones(2, dtype=[torch.float32, torch.int32][r]), 0),
        r"in dtype\n.*float32.*\n.*int32",
    ),
    "root": (lambda g, r: g.broadcast(ones(2), r), r"in root\n.*root 0.*\n.*root 1"),
    "reduce op": (lambda g, r: g.all_reduce(ones(2), cb.ReduceOp(r)), r"in reduce op\n.*SUM"),
    "switch": (switched_off_on_rank_1, r"in switch\n.*\n  rank 1: .*switched off"),
    "site": (from_two_lines, r"in call site\n.*\n.*\n.*debug_sites=false"),
    "block": (lambda g, r: in_a_block(g, 2 + r), r"rank 0: barrier\(\), call 3 of a coalescing"),
    "a long list": (
        lambda g, r: g.all_reduce_coalesced([ones(2) for _ in range(300)] + [ones(1 + r)]),
        r"in shape\n.* and 293 more",
    ),
    "gathered sizes": (
        lambda g, r: g.all_gather([ones(1), ones(2 + r)], ones(1 + 2 * r)),
        r"rank 1 sends \[3\] to rank 0, which expects \[2\]",
    ),
    "splits": (
        lambda g, r: g.all_to_all_single(ones(2 + r), ones(2), [1 + r, 1], [1, 1]),
        r"rank 0 sends \[1\] to rank 1, which expects \[2\]",
    ),
}


def errors_of(world, cases):
    errors = {}
    for name, case in cases.items():
        group = world.new_group()
        try:
            case(group, world.rank)
        except cb.CommError as error:
            errors[name] = error
        group.destroy_process_group()
    return errors


def test_every_difference_raises_on_every_rank(ranks, backend):
    cases = {name: case for name, (case, _) in DIFFERENCES.items()}
    first, second = ranks(errors_of, 2, f"{backend}(debug=true)", cases)
    for name, (_, pattern) in DIFFERENCES.items():
        assert type(first[name]) is type(second[name]) is cb.MismatchError, name
        assert str(first[name]) == str(second[name])
        assert re.search(pattern, str(first[name])), str(first[name])
    line = from_two_lines.__code__.co_firstlineno
    sites = re.findall(r"test_debug.py:(\d+)", str(first["site"]))
    assert sites == [str(line + 2), str(line + 4)]


def right_calls(world):
    """Every op, with whatever may rightly differ by rank."""
    r, seen = world.rank, set()
    cb.recorder.add_hook(lambda call: seen.add(call.op))
    x, gathered = torch.tensor([r + 1.0]), [ones(1), ones(2)]
    world.all_gather(gathered, ones(r + 1) * (r + 1))
    world.all_gather([ones(6), ones(6)], ones(2, 3))
    world.reduce_scatter(ones(r + 1), [ones(1), ones(2)])
    world.all_to_all([ones(r), ones(r)], [ones(0), ones(1)])
    world.all_to_all_single(ones(2 * r, 3), ones(1, 3), [r, r], [0, 1])
    world.all_to_all_single(ones(2), ones(2))
    world.gather(x, [ones(1), ones(1)] if r == 1 else None, 1)
    world.scatter(ones(1), [x, x] if r == 0 else None, 0)
    world.reduce(ones(1), 1)
    world.all_gather_single(ones(2) if r else ones(2, 1), x)
    world.reduce_scatter_single(ones(1), ones(2))
    world.all_gather_coalesced([ones(2)], [x])
    world.reduce_scatter_coalesced([ones(1)], [ones(2)])
    world.all_reduce_coalesced([ones(1), ones(2, dtype=torch.int64)])
    world.monitored_barrier()
    world.all_gather_object([0, 0], "x" * 1000 * r)
    world.broadcast_object_list(["x" * 1000], 1)
    world.gather_object("x" * 1000 * r, None if r else [0, 0])
    world.scatter_object_list([0], [1, "x" * 1000])
    (world.recv_object_list if r else world.send_object_list)([1], 1 - r)
    world.all_gather_uneven(ones(r))
    with world.coalescing_manager(async_ops=True) as block:
        world.all_reduce(x)
        (world.irecv if r else world.isend)(ones(1), 1 - r)
        world.all_reduce(x)
        world.broadcast(ones(1), 1)
        world.barrier()
    block.wait()
    (world.recv if r else world.send)(ones(1), 1 - r)
    # The check must not make an async call wait for the peer.
    if r == 1:
        world.recv(ones(1), 0)
    work = world.all_reduce(x, async_op=True)
    if r == 0:
        world.send(ones(1), 1)
    work.wait()
    return x.item(), [part.tolist() for part in gathered], seen


@pytest.mark.parametrize("spec", ["shm(debug=true)", "gloo(debug=true, debug_finite=true)"])
def test_a_right_program_passes(ranks, spec):
    (x, gathered, seen), (_, _, seen_too) = ranks(right_calls, 2, spec)
    assert (x, gathered) == (12, [[1], [2, 2]])
    aliases = {"inference_all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}
    assert set(OPERATIONS) - seen - seen_too == aliases | {"batch_isend_irecv", "all_gather_uneven"}


def test_values_that_are_not_finite_name_their_rank(ranks):
    def spoilt(r, value, dtype=torch.float32):
        return torch.tensor([[1, 2], [value if r else 3, 4]]).to(dtype)

    cases = {
        "nan": lambda g, r: g.all_reduce(spoilt(r, torch.nan)),
        "inf": lambda g, r: g.broadcast(spoilt(r, torch.inf, torch.float8_e5m2), 1),
        "send": lambda g, r: (g.send if r else g.recv)(spoilt(r, -torch.inf), 1 - r),
        "overwritten": lambda g, r: g.broadcast(spoilt(r, torch.nan), 0),
    }
    for errors in ranks(errors_of, 2, "shm(debug_finite=true)", cases):
        assert {name: error.ranks for name, error in errors.items()} == dict.fromkeys(
            ["nan", "inf", "send"], (1,)
        )
        assert re.search(r"^rank 1 .*nan at index \[1, 0\]\n  in all_reduce", str(errors["nan"]))


def test_the_variables(processes):
    def run():
        world = cb.init("shm")
        cases = {"site": from_two_lines, "shape": DIFFERENCES["shape"][0]}
        return list(errors_of(world, cases))

    env = {"COMMBACKEND_DEBUG": " On ", "COMMBACKEND_DEBUG_SITES": "0"}
    assert [outcome.value for outcome in processes(run, 2, env=env)] == [["shape"]] * 2


def test_ranks_must_agree_on_debug_mode(processes):
    def run():
        cb.init(f"shm(debug={os.environ['RANK']})")

    for outcome in processes(run, 2):
        assert isinstance(outcome.error, cb.ConfigError)
        assert "rank 1: shm debug=true" in str(outcome.error)


@pytest.mark.parametrize(
    ("variable", "value"), [("COMMBACKEND_DEBUG", "maybe"), ("COMMBACKEND_TRACE", "/no/such/x")]
)
def test_a_bad_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(cb.ConfigError, match=f"{variable}.*{value}"):
        cb.init("shm")


def differ_on_the_third_time(world):
    """By then each rank repeats what it has kept of an earlier call, or one of them does."""
    r, errors = world.rank, []
    for sizes, branch in (([2, 3], 0), ([2, 5], 0), ([2, 2], r)):
        group = world.new_group()
        try:
            for size, other_line in [(2, 0), (3, 0)] * 2 + [(2, 1), (sizes[r], branch)]:
                if other_line:
                    group.all_reduce(x := ones(size))
                else:
                    group.all_reduce(x := ones(size))
                assert x.tolist() == [2] * size
        except cb.MismatchError as error:
            errors.append(str(error).partition("\n")[0].rpartition(" in ")[2])
    return errors


def test_repeated_calls_are_still_compared(ranks):
    assert (
        ranks(differ_on_the_third_time, 2, "shm(debug=true)") == [["shape"] * 2 + ["call site"]] * 2
    )


def test_a_rank_that_dies_is_named(processes, backend):
    def run():
        world = cb.init(f"{backend}(debug=true)")
        for step in range(4):
            if (step, world.rank) == (3, 1):
                os._exit(1)
            world.all_reduce(ones(1))

    error = processes(run, 2)[0].error
    assert (type(error), error.ranks) == (cb.PeerError, (1,))
