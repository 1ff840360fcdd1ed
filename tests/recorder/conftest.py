import pytest

import commbackend as cb
from commbackend import recorder


@pytest.fixture
def alone():
    world = cb.init("shm")
    yield world
    recorder.stop()
    recorder.reset()
    world.destroy_process_group()
