"""Calls a group's native entries directly, with no framework in front of them."""

from commbackend_shm import _core

DECLINED = "declined"


class Forwarder:
    def __getattr__(self, name):
        return getattr(self._pending, name)

    def wait(self, seconds=None):
        return self._pending.wait(seconds)


class Handle(Forwarder):
    pass


class Entries:
    """Each op is an attribute, which gives DECLINED for what the core passes on."""

    def __init__(self, group, off=False):
        self.path, self.blocks, self._off = _core.NativePath(group._native), {}, off
        self.path.attach(self.blocks, Handle)

    def __getattr__(self, op):
        return self.path.entry(op, lambda *arguments: DECLINED, self._off)

    def open_block(self):
        self.blocks["open"] = True
        self.path.open_block()

    def run_block(self, async_op):
        self.blocks.clear()
        return self.path.run_block([], async_op)
