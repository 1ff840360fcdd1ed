"""`check_replicas`."""

from typing import Any

from .._debug.replicas import compare_replicas
from .process import joined_world
from .world import GroupLike, resolve


def check_replicas(module_or_data: Any, group: GroupLike = None) -> None:
    """Raises MismatchError on every rank, naming the first tensor whose bits differ between them.

    Of a module it compares the parameters, and of nested data the tensors, arrays, numbers and
    strings. The group still works.
    """
    members = joined_world() if group is None else resolve(group)
    if members is not None and members.rank >= 0:
        compare_replicas(members, module_or_data)
