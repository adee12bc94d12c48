import sys

import pytest

from tests.support.shell import wait_until

# The lock starts multiprocessing's resource tracker, a child process that does not belong to Ray.
PROGRAM = """
import multiprocessing
from kinoray.cluster.session import open_ray_session

with open_ray_session():
    lock = multiprocessing.RLock()
"""


@pytest.mark.faults
def test_private_ray_shutdown_does_not_kill_the_resource_tracker(shell):
    assert shell.run(sys.executable, "-c", PROGRAM).stderr == ""
    wait_until(lambda: not shell.list_processes(), timeout_seconds=5)
