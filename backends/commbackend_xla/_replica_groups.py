"""The partition of all replicas that XLA wants with each collective, of which a group is one part.

Groups that call in the same step must give the same partition, though none knows of the others.
"""

from collections.abc import Sequence

from commbackend import ConfigError

Partition = list[list[int]]


def parse_partition(text: str) -> Partition:
    """From the form `0+3/1+2`."""
    try:
        return [[int(replica) for replica in part.split("+")] for part in text.split("/")]
    except ValueError:
        raise ValueError(f"{text!r} is not a list of groups of replicas, as in 0+3/1+2") from None


def check_partition(partition: Partition, members: Sequence[int], replicas: int) -> Partition:
    listed = sorted(replica for part in partition for replica in part)
    if listed != list(range(replicas)) or list(members) not in partition:
        raise ConfigError(
            f"xla option 'replica_groups' must name each of the {replicas} replicas once, with "
            f"this group's as {'+'.join(map(str, members))}, but it is {partition}"
        )
    return sorted(partition, key=min)


def infer_partition(members: Sequence[int], replicas: int) -> Partition:
    """Right for the groups along any dimensions of a mesh, and for most splits in two."""
    others = sorted(set(range(replicas)) - set(members))
    rest = _shifted_copies(members, others)
    if rest is None:
        size = len(others) if len(others) % len(members) else len(members)
        rest = [others[start : start + size] for start in range(0, len(others), size)]
    return sorted([list(members), *rest], key=min)


def _shifted_copies(members: Sequence[int], others: Sequence[int]) -> Partition | None:
    free, copies = set(others), []
    while free:
        shift = min(free) - min(members)
        copies.append([member + shift for member in members])
        if not free.issuperset(copies[-1]):
            return None
        free.difference_update(copies[-1])
    return copies
