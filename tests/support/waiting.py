"""For what a background thread is to bring about."""

from commbackend._base.store import poll


def eventually(condition):
    assert poll(condition, 20)
    return True
