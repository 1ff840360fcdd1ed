"""The elements in which one bucket's bytes differ from another's.

A delta is three arrays: the changed elements' new bits, how many of them lie in each run of 256
elements, and each one's position in its run. So a changed element costs one byte beyond its own.
"""

import zlib

import torch
from torch import Tensor

from ..._base.dense import bytes_of

CHECKSUMS = 4
_RUN_BITS = 8
_RUN = 1 << _RUN_BITS
_WORD_BYTES = 8
# With more of the words changed, finding the elements costs more time than it saves.
_MOST_CHANGED_WORDS = 0.8
_SAMPLED_WORDS = 4096
# Bits are compared as integers, since 0.0 equals -0.0 and a NaN does not equal itself.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def update(old: Tensor, new: Tensor, itemsize: int) -> Tensor | None:
    """Makes `old` equal to `new`. Returns the delta's bytes, or None if `new` should go whole."""
    # Whole words first: that is several times faster than a search through the elements.
    new_words, old_words = new.view(torch.int64), old.view(torch.int64)
    sample = slice(None, None, len(new_words) // _SAMPLED_WORDS | 1)
    if (new_words[sample] != old_words[sample]).float().mean() > _MOST_CHANGED_WORDS:
        old.copy_(new)
        return None
    words = (new_words != old_words).nonzero().view(-1)
    if not len(words):
        return new.new_empty(0)
    element = _INTEGERS[itemsize]
    shift = (_WORD_BYTES // element.itemsize).bit_length() - 1
    after, before = (each.take(words).view(element) for each in (new_words, old_words))
    old_words.put_(words, after.view(torch.int64))
    changed = (after != before).nonzero().view(-1)
    # Shifts and masks, since torch divides integers ten times more slowly.
    positions = words.index_select(0, changed >> shift) << shift | changed & (1 << shift) - 1
    counts = torch.bincount(positions >> _RUN_BITS, minlength=_runs(new, element))
    arrays = after.index_select(0, changed), counts.short(), (positions & _RUN - 1).byte()
    delta = torch.cat([array.view(torch.uint8) for array in arrays])
    return delta if len(delta) < len(new) else None


def apply(delta: Tensor, packed: Tensor, itemsize: int) -> None:
    if not len(delta):
        return
    element = _INTEGERS[itemsize]
    counts_size = 2 * _runs(packed, element)
    changed = (len(delta) - counts_size) // (element.itemsize + 1)
    values, counts, offsets = delta.split([changed * element.itemsize, counts_size, changed])
    runs = torch.repeat_interleave(counts.clone().view(torch.int16).long())  # a copy is aligned
    packed.view(element).index_copy_(0, runs * _RUN + offsets, values.view(element))


def checksums(packed: Tensor) -> list[int]:
    """A CRC for each quarter, since one alone would pass a stale bucket once in 2**32."""
    return [zlib.crc32(bytes_of(part)) for part in packed.view(CHECKSUMS, -1)]


def _runs(packed: Tensor, element: torch.dtype) -> int:
    return -(-len(packed) // (element.itemsize * _RUN))
