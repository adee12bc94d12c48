import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinoray.cluster.resources import Node, WorkerAllocation, count_gpu_worker_slots, get_max_nodes, plan_allocation
from kinoray.errors import UserError

HEAD_NODE = Node(cpus=0, gpus=0)
CPU_NODE = Node(cpus=32, gpus=0)
GPU_NODE = Node(cpus=48, gpus=4)
MAX_NODES = [CPU_NODE, CPU_NODE, GPU_NODE, GPU_NODE, GPU_NODE]


def test_default_allocation_fills_one_gpu_node_before_scale_up():
    allocation = plan_allocation([HEAD_NODE], MAX_NODES, num_workers=None)
    assert allocation == WorkerAllocation(num_workers=4, cpus_per_worker=12, use_gpu=True)


def test_default_allocation_uses_all_alive_gpus():
    assert plan_allocation([HEAD_NODE, GPU_NODE, GPU_NODE], MAX_NODES, num_workers=None).num_workers == 8


def test_cpu_workers_get_the_largest_size_that_fits_within_nodes():
    nodes = [Node(cpus=8, gpus=0), Node(cpus=3, gpus=0)]
    assert plan_allocation(nodes, nodes, num_workers=2).cpus_per_worker == 4


def test_more_workers_than_gpus_are_rejected():
    with pytest.raises(UserError, match="--num-workers 13: the cluster has 12 GPUs"):
        plan_allocation([HEAD_NODE], MAX_NODES, num_workers=13)


def test_oversized_workers_are_rejected():
    with pytest.raises(UserError, match="resources for 6 workers of that size, but 8 requested"):
        plan_allocation([HEAD_NODE], MAX_NODES, num_workers=8, cpus_per_worker=20)


def test_cluster_without_cpus_suggests_declaring_autoscaling_limits():
    with pytest.raises(UserError, match=r"has 0 CPUs\. If it autoscales"):
        plan_allocation([HEAD_NODE], [HEAD_NODE], num_workers=None)


@given(
    nodes=st.lists(st.builds(Node, cpus=st.integers(0, 9), gpus=st.integers(0, 2)), min_size=1, max_size=4),
    num_workers=st.integers(1, 20),
)
def test_allocation_fits_unless_the_request_exceeds_capacity(nodes, num_workers):
    capacity = sum(node.gpus for node in nodes) or 4 * sum(node.cpus for node in nodes)
    if num_workers > capacity:
        with pytest.raises(UserError):
            plan_allocation(nodes, nodes, num_workers)
    else:
        allocation = plan_allocation(nodes, nodes, num_workers)
        assert allocation.num_workers == num_workers <= allocation.count_worker_slots(nodes)


def test_gpu_worker_slots_are_limited_by_cpus_and_by_gpus(monkeypatch):
    monkeypatch.setenv("KINORAY_WORKER_NODES", '[{"CPU": 3, "GPU": 1, "most": 1}, {"CPU": 48, "GPU": 2, "most": 1}]')
    assert count_gpu_worker_slots() == 3 + 8


@pytest.mark.parametrize("declaration", ["8 nodes", "8", '[{"CPU": 8}]'])
def test_malformed_autoscaling_limits_are_rejected(monkeypatch, declaration):
    monkeypatch.setenv("KINORAY_WORKER_NODES", declaration)
    with pytest.raises(UserError, match="KINORAY_WORKER_NODES must have the form"):
        get_max_nodes()
