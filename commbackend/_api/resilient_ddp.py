"""A DDP loop that goes on when its ranks die.

A rank saves a snapshot only once it has heard that every rank has finished the step. So the latest
snapshot that any survivor holds is a state which the whole job has reached, and all go back to it.
"""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._base.errors import CommError, CommTimeoutError, PeerError
from .._base.values import as_integer
from .._group.objects import from_each_rank
from .._group.state import state_of
from .._setup import replacement
from .growth import grow
from .snapshot import Snapshot, TrainingState
from .world import resolve

logger = logging.getLogger("commbackend")


class ResilientDDP(torch.nn.Module):
    """In place of DistributedDataParallel, for a loop that survives `commbackend run --replace`.

    `state` is whatever else a step changes: dicts, and objects with `state_dict` and
    `load_state_dict`. `wrap` builds DDP around `module`, anew after each failure. The state is
    copied every `save_every` steps, and a failure repeats the steps since then.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *state: Any,
        wrap: Callable[[torch.nn.Module], torch.nn.Module] = DistributedDataParallel,
        save_every: int = 1,
    ) -> None:
        super().__init__()
        if isinstance(module, DistributedDataParallel):
            raise TypeError("ResilientDDP: pass the module itself, and DDP's options through wrap=")
        if as_integer(save_every, "ResilientDDP: save_every") < 1:
            raise ValueError(f"ResilientDDP: save_every must be at least 1, not {save_every}")
        self.module = module
        self._loop = _Loop(module, TrainingState(module, [optimizer, *state]), wrap, save_every)

    def steps(self, stop: int, start: int = 0) -> Iterator[int]:
        """The numbers of all the job's steps. After a failure it recovers, and goes back.

        In a replacement, it starts where the job is. Call it once, on every rank.
        """
        if self._loop.has_begun:
            raise RuntimeError(
                "ResilientDDP.steps runs once, since a replacement could not tell which call the "
                "job is in. Count the steps of all epochs, and use divmod(step, steps_per_epoch)"
            )
        self._loop.has_begun = True
        return self._loop.run(as_integer(start, "steps: start"), as_integer(stop, "steps: stop"))

    def attempt(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a step's body. It ends the body if a rank is lost, for `steps` to recover."""
        return self._loop.attempt()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """DDP's. Before the first step, and without gradients, it is the module's own."""
        if self._loop.ddp is None and not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        return self._wrapped()(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """DDP's, for accumulating gradients within a step."""
        return self._wrapped().no_sync()  # type: ignore[no-any-return]

    def _wrapped(self) -> Any:
        if self._loop.ddp is None:
            raise RuntimeError("ResilientDDP trains only inside `for step in ddp.steps(...)`")
        return self._loop.ddp


class _Loop:
    def __init__(
        self,
        module: torch.nn.Module,
        state: TrainingState,
        wrap: Callable[[torch.nn.Module], torch.nn.Module],
        save_every: int,
    ) -> None:
        self._module, self._state, self._wrap, self._save_every = module, state, wrap, save_every
        self.ddp: torch.nn.Module | None = None
        self.has_begun = self._can_recover = False
        #: In words, the failure that the loop has yet to recover from.
        self._failure = ""
        self._snapshot = Snapshot(0, [], {})
        #: The rank whose snapshot was restored last.
        self._source = 0

    def run(self, start: int, stop: int) -> Iterator[int]:
        world = resolve(None) if replacement.is_expected() else None
        if not (world and replacement.roster_of(state_of(world).origin.job_store)):
            self.ddp = self._wrap(self._module)
            yield from range(start, stop)
            return
        self._can_recover, size = True, world.size
        if not replacement.is_replacement():
            own = {world.rank: self._state.pickle_own()}
            self._snapshot = Snapshot(start, self._state.copy_replicated([]), own)
        step = self._resume(size)
        while step < stop:
            yield step
            step += 1
            if not self._failure and ((step - start) % self._save_every == 0 or step == stop):
                with self.attempt():
                    self._save(step)
            if self._failure:
                step = self._resume(size)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        world = resolve(None) if self._can_recover else None
        try:
            yield
        except RuntimeError as error:
            # An error that has passed through DDP's C++ can lose its class.
            cause = (
                error if isinstance(error, CommError) else world and state_of(world).health.failure
            )
            if not (world and isinstance(cause, PeerError | CommTimeoutError)):
                raise
            self._failure = str(cause).partition("\n")[0]

    def _resume(self, size: int) -> int:
        """Brings the world to its size and every rank to one step, whoever dies meanwhile."""
        while True:
            failure, self._failure, self.ddp = self._failure, "", None
            if failure:
                gc.collect()  # the old DDP's hooks stay on the parameters for as long as it lives
                resolve(None).shrink()
                with self.attempt():
                    grow(size)
                if not self._failure and resolve(None).size < size:
                    seconds = resolve(None).timeout
                    raise CommTimeoutError(f"no replacement came within {seconds:g} s: {failure}")
            if not self._failure:
                with self.attempt():
                    self._restore_latest()
                    self.ddp = self._wrap(self._module)
                    self._save(self._snapshot.step)
            if not self._failure:
                if failure and resolve(None).rank == self._source:
                    logger.warning("going on from step %d after: %s", self._snapshot.step, failure)
                return self._snapshot.step

    def _restore_latest(self) -> None:
        world, own = resolve(None), self._snapshot
        # Before the first save a rank has only its own state, and a replacement has none.
        offers = from_each_rank(world, (len(own.per_rank) > 0, own.step, len(own.per_rank)))
        if not max(offers)[0]:
            raise CommError("every rank that held the training state has died")
        self._source = offers.index(max(offers))
        if min(offers) < max(offers):
            self._snapshot = own.broadcast(world, self._source)
        self._state.restore(self._snapshot, world.rank)

    def _save(self, step: int) -> None:
        per_rank = dict(enumerate(from_each_rank(resolve(None), self._state.pickle_own())))
        replicated = self._state.copy_replicated(self._snapshot.replicated)
        self._snapshot = Snapshot(step, replicated, per_rank)
