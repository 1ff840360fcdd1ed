"""Reading where another thread is."""

import gc
import sys
import threading

import pytest

from commbackend._base.sites import call_site, whereabouts
from commbackend._runtime.work import HostWork


def test_a_callback_is_not_placed_where_its_call_happened_to_end():
    library = {"__name__": "torch.hooks", "sys": sys, "call_site": call_site, "sites": []}
    exec("def hook(error): sites.append(call_site(sys._getframe()))", library)
    work = HostWork("all_reduce", [])
    work.when_done(library["hook"])
    work.run(tuple)
    library["hook"](None)
    in_callback, called_here = library["sites"]
    assert (in_callback, called_here.rpartition(":")[0]) == (None, __file__)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="only it collects in such a read")
def test_nothing_is_collected_while_another_threads_frames_are_read():
    """A finalizer could let that thread run on, and free them."""
    arrived, released, collected_in = threading.Event(), threading.Event(), []
    library = {"__name__": "torch.deep", "wait": released.wait, "arrive": arrived.set}
    exec("def call(depth): call(depth - 1) if depth else (arrive(), wait())", library)
    thread = threading.Thread(target=lambda: library["call"](400))
    thread.start()
    arrived.wait()
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: collected_in.append(sys._getframe(1).f_code))
    gc.set_threshold(50)
    try:
        site, is_in_a_call, _ = whereabouts(0, thread.ident)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
        released.set()
        thread.join()
    assert call_site.__code__ not in collected_in
    assert (site.rpartition(":")[0], is_in_a_call, gc.isenabled()) == (__file__, True, True)
