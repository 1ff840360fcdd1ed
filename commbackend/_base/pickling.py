"""The two ways in which an object travels between ranks, as in torch's object collectives."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Codec(NamedTuple):
    #: It takes the value and a pickle protocol.
    dumps: Callable[[Any, int], bytes]
    loads: Callable[[Any], Any]


def _save(value: Any, protocol: int) -> bytes:
    torch.save(value, file := io.BytesIO())  # the restricted loader reads only torch's own protocol
    return file.getvalue()


def _load_weights_only(payload: bytes | memoryview) -> Any:
    return torch.load(io.BytesIO(payload), weights_only=True)


PICKLE = Codec(pickle.dumps, pickle.loads)
#: Loading runs no code of the sender's choice.
WEIGHTS_ONLY = Codec(_save, _load_weights_only)
