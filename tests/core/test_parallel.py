"""Concurrent work is all done, or stops soon with the right error."""

import threading
import time

import pytest

from ckptstore.parallel import for_each


@pytest.mark.parametrize("workers", [1, 2, 8])
@pytest.mark.parametrize("count", [0, 1, 1000])
def test_every_item_is_taken_once(workers, count):
    done = []
    for_each(done.append, iter(range(count)), workers)
    assert sorted(done) == list(range(count))


def test_the_earliest_failure_is_raised_though_it_comes_last():
    second_failed = threading.Event()

    def fail(item):
        if item == 0:
            second_failed.wait(10)
            time.sleep(0.01)
        second_failed.set()
        raise IndexError(item)

    with pytest.raises(IndexError, match=r"^0$"):
        for_each(fail, range(100), 2)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("on_this_thread", [True, False])
def test_any_thread_can_stop_the_work(error, on_this_thread):
    caller, started = threading.current_thread(), []

    def work(item):
        started.append(item)
        if (threading.current_thread() is caller) == on_this_thread:
            raise error
        time.sleep(0.01)

    with pytest.raises(error):
        for_each(work, range(1000), 2)
    assert len(started) < 1000
