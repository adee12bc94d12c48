import gc
import threading
from dataclasses import dataclass

import pytest

from kinoray.cluster.environment import GC_THRESHOLDS
from kinoray.cluster.executor import RayExecutor, SmallJobPolicy, map_items_in_threads, should_use_ray
from kinoray.errors import UserError


@pytest.mark.parametrize(
    ("is_large_job", "num_workers", "expected"),
    [(False, None, False), (True, None, True), (False, 1, True), (True, 0, False)],
)
def test_requested_worker_count_overrides_job_size(is_large_job, num_workers, expected):
    assert should_use_ray(is_large_job=is_large_job, num_workers=num_workers) is expected


@pytest.mark.parametrize(
    ("policy", "address", "expected"),
    [
        (SmallJobPolicy.LOCAL, "127.0.0.1:6379", False),
        (SmallJobPolicy.CLUSTER, "127.0.0.1:6379", True),
        (SmallJobPolicy.CLUSTER, "local", False),
        (SmallJobPolicy.ANY_RAY, "local", True),
    ],
)
def test_small_job_follows_its_policy(monkeypatch, policy, address, expected):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert should_use_ray(is_large_job=False, small_job_policy=policy) is expected


def test_threads_map_every_item():
    assert sorted(map_items_in_threads(abs, [-1, -2, -3], thread_count=2)) == [1, 2, 3]


def test_closing_the_thread_map_cancels_running_calls():
    started = threading.Event()
    cancelled = threading.Event()
    wait_results = []

    def process(is_slow):
        if is_slow:
            started.set()
            wait_results.append(cancelled.wait(timeout=10))
        else:
            started.wait(timeout=10)

    results = map_items_in_threads(process, [False, True], thread_count=2, cancel=cancelled.set)
    next(results)
    results.close()
    assert wait_results == [True]


def test_actor_keeps_state_and_order(ray_cluster):
    @dataclass
    class RunningTotal:
        total: int = 0

        def __call__(self, value):
            self.total += value
            return self.total

    with RayExecutor({}) as executor:
        assert list(executor.map_items(RunningTotal(), [1, 2, 3], actor_count=1)) == [1, 3, 6]


def test_user_error_from_a_task_is_raised_unwrapped(ray_cluster):
    def reject_video(name):
        raise UserError(f"{name} is invalid.")

    with RayExecutor({}) as executor, pytest.raises(UserError, match=r"^a\.mp4 is invalid\.$"):
        list(executor.map_items(reject_video, ["a.mp4"]))


def test_tasks_run_with_tuned_gc_thresholds(ray_cluster):
    with RayExecutor({}) as executor:
        assert list(executor.map_items(lambda _: gc.get_threshold()[0], [None])) == [GC_THRESHOLDS[0]]


@pytest.mark.faults
@pytest.mark.parametrize("actor_count", [None, 1])
def test_task_that_always_kills_its_worker_fails_the_job(shell, actor_count):
    script = f"""
import os, sys
from kinoray.cluster.executor import RayExecutor
from kinoray.errors import UserError

try:
    with RayExecutor({{}}) as executor:
        list(executor.map_items(os._exit, [1], actor_count={actor_count}))
except UserError as error:
    sys.exit(str(error))
"""
    assert "A worker died 4 times" in shell.run("python", "-c", script, exit_code=1).stderr
