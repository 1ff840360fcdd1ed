"""Counts this process's optimizer steps, so that a call can be placed in the training run."""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

#: The step that the program is in, from 1, by its busiest optimizer. It is 0 before `count`.
current = 0
_taken: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


@functools.cache
def count() -> None:
    global current
    current = 1
    register_optimizer_step_post_hook(_after_step)


def taken_by(optimizer: Optimizer) -> int:
    return _taken.get(optimizer, 0)


def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    global current
    _taken[optimizer] = taken_by(optimizer) + 1
    current = max(current, _taken[optimizer] + 1)
