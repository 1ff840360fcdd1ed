"""Counts the messages and bytes that one rank of `ucx` sends in a small and a large all-reduce."""

import argparse

import torch
from tabulate import tabulate

import commbackend as cb
from commbackend.testing import run_ranks
from commbackend_ucx import UcxBackend

SIZES = {"8 B": 8, "16 MiB": 16 << 20}


def count() -> list[tuple[int, int]]:
    world = cb.get_world_group()
    assert isinstance(world, UcxBackend)

    def sent_by(tensor: torch.Tensor) -> tuple[int, int]:
        messages, size = world._native.sent()
        world.all_reduce(tensor)
        after = world._native.sent()
        return after[0] - messages, after[1] - size

    # The first call may open links, and a rank that has to wait for long tells the others so.
    return [min(sent_by(torch.zeros(size // 4)) for _ in range(3)) for size in SIZES.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[2, 8, 32])
    rows = []
    for ranks in parser.parse_args().ranks:
        busiest = map(max, zip(*run_ranks(count, ranks, "ucx"), strict=True))
        rows.append([ranks, *(number for pair in busiest for number in pair)])
    headers = [f"{name}: {unit}" for name in SIZES for unit in ("messages", "bytes")]
    print(tabulate(rows, ["Ranks", *headers], "github", intfmt=","))


if __name__ == "__main__":
    main()
