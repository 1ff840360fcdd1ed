"""What a backend's author needs beside `Backend`, `ReduceOp` and the errors."""

from ._base.agreement import CallTally, require_same_call
from ._base.arithmetic import reduce_locally
from ._base.values import one_of, parse_bool, parse_count, parse_duration, parse_size
from ._group.route import Route, find_route
from ._ops.matching import Envelope, Matcher
from ._ops.transport import COLLECTIVE_TAG, Message, Rendezvous, Shortcuts, Transfer
from ._setup.wrapper import Wrapper

__all__ = [
    "COLLECTIVE_TAG",
    "CallTally",
    "Envelope",
    "Matcher",
    "Message",
    "Rendezvous",
    "Route",
    "Shortcuts",
    "Transfer",
    "Wrapper",
    "find_route",
    "one_of",
    "parse_bool",
    "parse_count",
    "parse_duration",
    "parse_size",
    "reduce_locally",
    "require_same_call",
]
