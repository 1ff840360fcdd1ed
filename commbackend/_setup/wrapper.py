"""`Wrapper`: the base of a backend that stands in front of another."""

import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base.agreement import CallTally
from .._base.errors import CommError, CommTimeoutError, ConfigError
from .._group.backend import Backend
from .._ops import primitives
from .._ops.transport import Message, Transfer
from .config import AUTO, parse_spec
from .selection import check_spec


def _parse_inner(text: str) -> str:
    choice, *others = parse_spec(text)
    if others:
        raise ValueError("it takes one backend; give each device a wrapper of its own")
    if common := check_spec(text):
        raise ValueError(f"{min(common)} is an option of the whole group; give it to the wrapper")
    return f"cpu:{text}" if (choice.device, choice.name) == (None, AUTO) else text


class Wrapper(Backend):
    """A backend that hands all that it does not override to the one in its option `inner`.

    An override of `do_all_reduce` or the like also gets that op's list and coalesced forms.
    """

    #: Those that it can wrap a backend for. Once it is connected, those of `inner`.
    device_types: ClassVar[tuple[str, ...]] = ("cpu", "cuda", "xpu")
    compares_calls = True
    keeps_to_ports = True

    #: The wrapped backend, whose `do_` methods an override calls.
    inner: Backend

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.option_parsers = {"inner": _parse_inner, **cls.option_parsers}

    def forward(self, primitive: str, *arguments: Any) -> None:
        """Runs each collective that is not overridden, given the name of its `do_` method."""
        primitives.primitive(self.inner, primitive)(*arguments)

    def do_connect(self) -> None:
        spec, takes = self.options.get("inner", f"cpu:{AUTO}"), self.device_types
        self.inner = inner = self.new_inner(spec, range(self.size), "inner")
        vars(self).update(
            device=inner.device,
            device_types=inner.device_types,
            async_mode=inner.async_mode,
            unsupported={**inner.unsupported, **self.unsupported},
        )
        if foreign := set(inner.device_types) - set(takes):
            raise ConfigError(f"{self.get_backend()} cannot wrap a backend for {min(foreign)}")
        self.__comparison = _Comparison(inner)

    def do_announce(self, call: tuple[object, ...]) -> None:
        self.__comparison.announce(call)

    def do_isend(self, tensor: Tensor, dst: int, tag: int) -> Transfer:
        return self.inner.do_isend(tensor, dst, tag)

    def do_irecv(
        self, tensor: Tensor, src: int | None, tag: int, at_most: bool = False
    ) -> Transfer:
        return self.__start([Message(False, tensor, src, tag, at_most)])[0]

    def do_batch(self, messages: Sequence[Message]) -> list[Transfer]:
        if _overrides(self, "do_isend") or _overrides(self, "do_irecv"):
            return super().do_batch(messages)
        return self.__start(messages)

    def do_abort(self, cause: CommError) -> None:
        self.inner.do_abort(cause)

    def do_close(self) -> None:
        if hasattr(self, "inner"):
            self.inner.destroy_process_group()

    def do_skip(self) -> None:
        self.inner.do_skip()

    def do_set_timeout(self, seconds: float) -> None:
        self.inner.timeout = seconds
        self.inner.do_set_timeout(seconds)

    def do_enter_worker(self) -> None:
        self.inner.do_enter_worker()

    def do_empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return self.inner.do_empty(count, dtype)

    def dead_ranks(self) -> Sequence[int]:
        return self.inner.dead_ranks()

    def eager(self) -> AbstractContextManager[None]:
        return self.inner.eager()

    def __start(self, messages: Sequence[Message]) -> list[Transfer]:
        return primitives.primitive(self.inner, "do_batch")(messages)  # type: ignore[no-any-return]


def _overrides(wrapper: Wrapper, primitive: str) -> bool:
    return getattr(type(wrapper), primitive) is not getattr(Wrapper, primitive)


def _forwarding(primitive: str, plain_form: str) -> Callable[..., None]:
    def method(self: Wrapper, *arguments: Any) -> None:
        if primitive != plain_form and _overrides(self, plain_form):
            getattr(Backend, primitive)(self, *arguments)
        else:
            self.forward(primitive, *arguments)

    return method


for _plain, _others in primitives.FORMS.items():
    for _name in (_plain, *_others):
        setattr(Wrapper, _name, _forwarding(_name, _plain))


class _Comparison:
    """Compares the calls as they were made: two that differ may reach `inner` as the same one."""

    def __init__(self, inner: Backend) -> None:
        self._inner, self._tally = inner, CallTally(inner.rank)
        self._terms = array.array("q", [0] * inner.size)
        with torch.inference_mode(False):
            self._all = torch.frombuffer(self._terms, dtype=torch.uint8)
            self._own = self._all.view(inner.size, -1)[inner.rank]

    def announce(self, call: tuple[object, ...]) -> None:
        inner = self._inner
        if inner.compares_calls:
            inner.do_announce(call)
        elif inner.async_mode == "thread" and inner.size > 1:  # it would stall an accelerator
            self._terms[inner.rank] = self._tally.enter(call)
            self._exchange()
            self._tally.check(sum(self._terms), inner.size)

    def _exchange(self) -> None:
        """A failure goes to the roll call, which names the user's call and not this one."""
        try:
            self._inner.do_all_gather(self._all, self._own)
        except CommTimeoutError as error:
            raise TimeoutError(str(error)) from error
        except CommError as error:
            lost = ConnectionError(str(error))
            lost.suspects = [*map(self._inner.ranks.index, error.ranks)]  # type: ignore[attr-defined]
            raise lost from error
