"""What a backend's author needs beside `Backend`, `ReduceOp` and the errors."""

from ._primitives import COLLECTIVE_TAG, Message, Shortcuts, Transfer
from ._rendezvous import Rendezvous
from ._tally import CallTally
from ._values import one_of, parse_bool, parse_count, parse_duration, parse_size

__all__ = [
    "COLLECTIVE_TAG",
    "CallTally",
    "Message",
    "Rendezvous",
    "Shortcuts",
    "Transfer",
    "one_of",
    "parse_bool",
    "parse_count",
    "parse_duration",
    "parse_size",
]
