"""Reading the frames of another thread or of a suspended coroutine."""

import gc
import sys
import threading

import pytest

from asyncdag._observe.stacks import thread_frames


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="only Python 3.11 collects in the middle of a C function")
def test_the_collector_does_not_run_while_another_threads_frames_are_read():
    def descend(depth):
        if depth:
            return descend(depth - 1)
        deep.set()
        done.wait()

    def note(phase, info):
        if threading.current_thread() is threading.main_thread():
            interrupted.add(sys._getframe(1).f_code.co_name)

    deep, done, interrupted, thresholds = threading.Event(), threading.Event(), set(), gc.get_threshold()
    thread = threading.Thread(target=descend, args=[100])
    thread.start()
    deep.wait()
    gc.callbacks.append(note)
    gc.set_threshold(10)
    gc.enable()
    try:
        frames = thread_frames(thread.ident)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
        done.set()
        thread.join()
    assert [frame.f_code.co_name for frame in frames].count("descend") == 101
    assert "thread_frames" not in interrupted and gc.isenabled()
