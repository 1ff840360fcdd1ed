"""The op table: every `Op` that the families' modules define.

The gate, the switches, the recorder, call comparison and the conformance suite all read it.
"""

from . import moves, reductions, transfers
from .call import Op

OPS: dict[str, Op] = {
    op.name: op
    for module in (reductions, moves, transfers)
    for name, op in vars(module).items()
    if isinstance(op, Op) and not name.startswith("_")
}
FAMILIES = tuple(dict.fromkeys(op.family for op in OPS.values()))
