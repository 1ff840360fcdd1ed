"""A backend with only the three required methods, so everything else is the framework's."""

import collections

import torch

import commbackend as cb
from commbackend._base.store import poll
from commbackend.plugin import Transfer


class Mail(Transfer):
    def __init__(self, collect=None):
        self._collect = collect

    def wait(self):
        return self._collect() if self._collect else None


class Minimal(cb.Backend):
    """Every message is a key in the store."""

    unsupported = {"any_source": "a key names its sender"}  # noqa: RUF012

    def do_connect(self):
        self.counts = collections.Counter()

    def next_key(self, *route):
        self.counts[route] += 1
        return f"{route}/{self.counts[route]}"

    def do_isend(self, tensor, dst, tag):
        raw = tensor.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        self.store.set(self.next_key(self.rank, dst, tag), raw)
        return Mail()

    def do_irecv(self, tensor, src, tag, at_most=False):
        key = self.next_key(src, self.rank, tag)

        def collect():
            if not poll(lambda: self.store.check([key]), self.timeout):
                raise TimeoutError
            if raw := bytearray(self.store.get(key)):
                front = tensor.view(torch.uint8)[: len(raw) if at_most else None]
                front.copy_(torch.frombuffer(raw, dtype=torch.uint8))

        return Mail(collect)
