"""A rank that gives up a set-up and lives on holds up nobody, wherever its peers have got to."""

import os
import time

import pytest

import commbackend as cb


@pytest.mark.parametrize("spec", ["shm", "ucx", "gloo", "hybrid", "compress(inner=shm)"])
def test_a_peer_that_has_gone_on_to_connect_hears_of_it(processes, spec):
    def rank():
        from commbackend._group.bootstrap import StoreBootstrap

        def interrupt(*_):
            raise KeyboardInterrupt

        cb.init("shm")
        if os.environ["RANK"] == "1":
            StoreBootstrap._wait = interrupt  # it has answered, so the first round is complete
            with pytest.raises(KeyboardInterrupt):
                cb.new_group(backend=spec)
            return cb.barrier()
        time.sleep(0.3)
        with pytest.raises(cb.PeerError, match="rank 1 failed while setting up") as caught:
            cb.new_group(backend=spec, timeout=8)
        cb.barrier()
        return list(caught.value.ranks)

    assert [(each.traceback or each.value) for each in processes(rank, 2)] == [[1], None]
