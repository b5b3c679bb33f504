"""Callbacks for the end of a task."""

import os
import queue
import threading
import time

import numpy as np
import pytest
import shardvan as sv
from ranks import run_job


def held_pull(node, name):
    """A pull that runs until the function that comes with it is called."""
    tensor, x = node.tensor(name, 1), np.zeros(1, np.float32)
    return tensor.pull(x), lambda: tensor.push(np.ones(1, np.float32)).wait()


def callback_threads():
    return [thread for thread in threading.enumerate() if thread.name == "shardvan-callbacks"]


def test_a_callback_runs_once_with_the_result_and_its_thread_then_ends():
    def work(node):
        ended = queue.Queue()
        (good, release), (bad, _) = held_pull(node, "a"), held_pull(node, "b")
        with pytest.raises(sv.Invalid):
            good.on_end(None)
        good.on_end(lambda _: 1 / 0)
        good.on_end(ended.put)
        bad.on_end(ended.put)
        time.sleep(0.25)
        assert ended.empty() and len(callback_threads()) == 1
        release()
        assert ended.get(timeout=60) is good and good.done()
        bad.cancel()
        with pytest.raises(sv.Cancelled):
            ended.get(timeout=60).done()
        good.on_end(ended.put)
        assert ended.get(timeout=60) is good
        for thread in callback_threads():
            thread.join(60)
        assert ended.empty() and not callback_threads()

    run_job(work, 1, 1)


def test_a_callback_may_post_wait_for_another_and_close_the_node():
    def work(node):
        (first, release), (left, _) = held_pull(node, "a"), held_pull(node, "b")
        released, second_ended, closed, left_ended = (threading.Event() for _ in range(4))

        def go_on(_):
            second, release_second = held_pull(node, "c")
            second.on_end(lambda _: second_ended.set())
            release_second()
            assert second_ended.wait(60) and released.wait(60)
            node.close()
            closed.set()

        left.on_end(lambda _: left_ended.set())
        first.on_end(go_on)
        release()
        released.set()
        assert closed.wait(60) and left_ended.wait(60)
        with pytest.raises(sv.Closed):
            left.on_end(print)

    run_job(work, 1, 1)


def test_a_forked_child_runs_its_own_callbacks_and_not_its_parents():
    def in_child(ended):
        with sv.init() as own:
            task, release = held_pull(own, "a")
            task.on_end(lambda _: ended.put("child"))
            release()
            return ended.get(timeout=60) == "child" and ended.empty()

    def work(node):
        ended = queue.Queue()
        task, release = held_pull(node, "a")
        task.on_end(lambda _: ended.put("parent"))
        if (child := os.fork()) == 0:
            try:
                os._exit(not in_child(ended))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and ended.empty()
        release()
        assert ended.get(timeout=60) == "parent"

    run_job(work, 1, 1)


def test_the_threads_of_a_burst_end_while_callbacks_keep_coming():
    def work(node):
        task, release = held_pull(node, "a")
        burst, ended = threading.Barrier(21), queue.Queue()
        for _ in range(20):
            task.on_end(lambda _: burst.wait(60))
        release()
        burst.wait(60)
        for _ in range(2000):
            task.on_end(ended.put)
            ended.get(timeout=60)
        assert len(callback_threads()) < 10

    run_job(work, 1, 1)
