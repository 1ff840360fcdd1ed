"""Which parameters are in each of DDP's all-reduces.

A row says which model made the call. A note lists that model's buckets in the order in which DDP
reduces them, and is written again when DDP rearranges them, as it does after its first pass.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from .._base import torch_internals as internals
from .._base.errors import UnsupportedError

# DDP has settled its buckets by then, even with a static graph.
_PASSES_TO_WATCH = 3
# Other code reduces gradients too, and each search of the process takes a tenth of a second.
_MOST_VAIN_SEARCHES = 2


class _Model:
    def __init__(self, number: int, ddp: DistributedDataParallel) -> None:
        self.number, self.ddp = number, weakref.ref(ddp)
        sizes = (parameter.numel() for parameter in ddp.parameters() if parameter.requires_grad)
        self.elements_to_watch = _PASSES_TO_WATCH * sum(sizes)
        self.calls = 0
        #: The backward pass at whose end the buckets will be looked at.
        self.watched_pass = -1
        self.buckets: list[Any] = []


class BucketWatcher:
    def __init__(self, note: Callable[[str, Any], None]) -> None:
        self._note, self._models = note, WeakIdKeyDictionary()
        self._count, self._vain_searches = 0, 0

    def model_of(self, node: Any, elements: int) -> int:
        """The number, from 1, of the DDP model that makes an all-reduce in this node, or else 0."""
        if (parameter := getattr(node, "variable", None)) is None:
            return 0
        if parameter not in self._models and self._vain_searches < _MOST_VAIN_SEARCHES:
            self._find_models()
            self._vain_searches += parameter not in self._models
        model: _Model | None = self._models.get(parameter)
        if model is None:
            return 0
        if model.elements_to_watch > 0:
            model.elements_to_watch -= elements
            if model.watched_pass != internals.current_graph_task():
                model.watched_pass = internals.current_graph_task()
                # Not now, since DDP's reducer is locked while it makes the call.
                describe = functools.partial(self._describe, model, model.calls)
                internals.autograd_engine.queue_callback(describe)
        model.calls += 1
        return model.number

    def _find_models(self) -> None:
        for each in gc.get_objects():
            # Not by `isinstance`, which runs a proxy's own code.
            if issubclass(type(each), DistributedDataParallel) and "reducer" in vars(each):
                known = (self._models.get(parameter) for parameter in each.parameters())
                if not any(model and model.ddp() is each for model in known):
                    self._count += 1
                    model = _Model(self._count, each)
                    for parameter in each.parameters():
                        self._models[parameter] = model

    def _describe(self, model: _Model, first_call: int) -> None:
        if (ddp := model.ddp()) is None:
            return
        names = {parameter: name for name, parameter in ddp.module.named_parameters()}
        try:
            buckets = [
                [bucket.buffer().numel(), [names.get(each, "?") for each in bucket.parameters()]]
                for bucket in internals.copy_of_buckets(ddp.reducer)
            ]
        except (RuntimeError, UnsupportedError):  # there may be no memory for the copy
            buckets = []
        if buckets != model.buckets:
            model.buckets = buckets
            self._note("buckets", [model.number, first_call, buckets])


def parameters_in(layouts: Sequence[Any], model: int, sizes: Iterable[int]) -> list[str]:
    """Those of the last of a model's all-reduces, given the elements of each one up to that."""
    starts = {first: buckets for number, first, buckets in layouts if number == model}
    buckets: list[Any] = []
    names: list[str] = []
    position = 0
    for call, elements in enumerate(sizes):
        if call in starts:
            buckets, position = starts[call], 0
        names = []
        if buckets and buckets[position][0] == elements:  # or it is a hook's own all-reduce
            names, position = buckets[position][1], (position + 1) % len(buckets)
    return names
