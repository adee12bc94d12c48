"""Checks the deployment files in cluster/ and infra/ for consistency with the code. Nothing is deployed."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from kinoray.cluster.environment import NO_TELEMETRY_ENVIRONMENT
from kinoray.cluster.resources import Node, WorkerAllocation, count_cpus_for_cpu_tasks, get_max_nodes, plan_allocation
from kinoray.models.registry import get_family
from kinoray.training.command_line import resolve_train_config
from tests.support.nodes import SECRET_VARIABLES, read_image_environment, render_compose_config
from tests.support.shell import REPOSITORY_ROOT

SECRET = "hunter2"

requires_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on the PATH")


def read_cluster_file(name):
    return yaml.safe_load((REPOSITORY_ROOT / "cluster" / name).read_text())


@pytest.fixture(scope="module")
def ray_up_config():
    from ray.autoscaler._private.util import fillout_defaults

    return fillout_defaults(read_cluster_file("ray-up.yaml"))


def test_ray_up_config_matches_the_ray_schema(ray_up_config):
    from ray.autoscaler._private.util import validate_config

    validate_config(ray_up_config)


def test_ray_up_config_requires_a_token(ray_up_config):
    assert ray_up_config["auth_mode"] == "token"


def test_ray_up_nodes_have_explicit_security_groups(ray_up_config):
    for node_type in ray_up_config["available_node_types"].values():
        assert node_type["node_config"]["SecurityGroupIds"]


def test_ray_up_declared_limits_match_the_node_types(ray_up_config, monkeypatch):
    _, assignment = shlex.split(ray_up_config["docker"]["head_run_options"][-1])
    name, _, value = assignment.partition("=")
    monkeypatch.setenv(name, value)
    expected_nodes = []
    for type_name in ("decoding", "training"):
        node_type = ray_up_config["available_node_types"][type_name]
        node = Node(cpus=node_type["resources"]["CPU"], gpus=node_type["resources"].get("GPU", 0))
        expected_nodes += [node] * node_type["max_workers"]
    assert get_max_nodes() == expected_nodes


@pytest.fixture
def kuberay_cluster(monkeypatch):
    """The RayCluster manifest. The head container's environment variable is also set in this process."""
    manifest = read_cluster_file("kuberay/cluster.yaml")
    (variable,) = manifest["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]
    monkeypatch.setenv(variable["name"], variable["value"])
    return manifest


def test_kuberay_declared_limits_match_the_worker_groups(kuberay_cluster):
    expected_nodes = []
    for group in kuberay_cluster["spec"]["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        node = Node(cpus=int(limits["cpu"]), gpus=int(limits.get("nvidia.com/gpu", 0)))
        expected_nodes += [node] * group["maxReplicas"]
    assert get_max_nodes() == expected_nodes


def test_kuberay_cpu_tasks_use_only_the_cpu_worker_group(kuberay_cluster):
    assert count_cpus_for_cpu_tasks() == 8 * 30


def test_kuberay_cluster_requires_a_token(kuberay_cluster):
    assert kuberay_cluster["spec"]["authOptions"]["mode"] == "token"


def test_kuberay_head_service_is_internal(kuberay_cluster):
    assert kuberay_cluster["spec"]["headGroupSpec"]["serviceType"] == "ClusterIP"


def test_kuberay_job_selects_the_cluster(kuberay_cluster):
    selector = read_cluster_file("kuberay/job.yaml")["spec"]["clusterSelector"]
    assert selector["ray.io/cluster"] == kuberay_cluster["metadata"]["name"]


def test_kuberay_job_fits_the_cluster(kuberay_cluster):
    _, _, family_name, *arguments = shlex.split(read_cluster_file("kuberay/job.yaml")["spec"]["entrypoint"])
    config = resolve_train_config(get_family(family_name), arguments)
    allocation = plan_allocation([Node(cpus=0, gpus=0)], get_max_nodes(), config.num_workers)
    assert allocation == WorkerAllocation(num_workers=8, cpus_per_worker=11, use_gpu=True)


def test_image_does_not_run_as_root():
    dockerfile = (REPOSITORY_ROOT / "infra/Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == ["1000"]


def test_image_disables_ray_and_mlflow_telemetry():
    expected = {name: value for name, value in NO_TELEMETRY_ENVIRONMENT.items() if not name.startswith("HF_")}
    assert expected.items() <= read_image_environment().items()


@pytest.fixture(scope="module")
def compose_services():
    result = render_compose_config(dict.fromkeys(SECRET_VARIABLES, SECRET), "compose.gpu.yaml")
    return json.loads(result.stdout)["services"]


@requires_compose
@pytest.mark.parametrize("variable", SECRET_VARIABLES)
def test_compose_requires_every_secret(variable):
    variables = dict.fromkeys(SECRET_VARIABLES, SECRET) | {variable: ""}
    assert variable in render_compose_config(variables).stderr


@requires_compose
def test_compose_publishes_ports_only_on_loopback(compose_services):
    host_addresses = {port["host_ip"] for service in compose_services.values() for port in service.get("ports", [])}
    assert host_addresses == {"127.0.0.1"}


@requires_compose
def test_long_running_compose_services_have_health_checks(compose_services):
    assert [name for name, service in compose_services.items() if "healthcheck" not in service] == ["bucket"]


@requires_compose
def test_compose_commands_contain_no_secrets(compose_services):
    for service in compose_services.values():
        assert SECRET not in str(service.get("command"))
