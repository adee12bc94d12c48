"""Runs the services of infra/compose.yaml on simulated nodes, which are sets of Linux namespaces. Requires root."""

import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.shell import REPOSITORY_ROOT, wait_until

SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "POSTGRES_PASSWORD", "RAY_AUTH_TOKEN")

SUBNET_PREFIX = "10.77.0"
BRIDGE_NAME = "bridge0"
BRIDGE_ADDRESS = f"{SUBNET_PREFIX}.1"  # The address of the test process.
S3_PORT = 8333
WORKER_NAMES = ("ray-worker-1", "ray-worker-2", "ray-worker-3", "ray-worker-4")
NODE_ADDRESSES = {
    name: f"{SUBNET_PREFIX}.{host_number}"
    for host_number, name in enumerate(("postgres", "storage", "mlflow", "ray-head", *WORKER_NAMES), start=2)
}

_NAMESPACE_FLAGS = ("--net", "--mount", "--uts", "--ipc", "--pid")


def render_compose_config(variables, *override_files):
    """Run `docker-compose config` on compose.yaml and `override_files` with `variables`, and return the result."""
    command = ["docker-compose"]
    for name in ("compose.yaml", *override_files):
        command += ["--file", REPOSITORY_ROOT / "infra" / name]
    command += ["config", "--format", "json"]
    return subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)


def read_image_environment():
    """Return the variables that the Dockerfile's ENV instruction sets."""
    dockerfile = (REPOSITORY_ROOT / "infra/Dockerfile").read_text()
    (instruction,) = re.findall(r"^ENV ((?:.*\\\n)*.*)", dockerfile, re.MULTILINE)
    return dict(assignment.split("=", 1) for assignment in shlex.split(instruction.replace("\\\n", "")))


def run_ip_command(command):
    """Run `ip` with the arguments in the string `command`."""
    subprocess.run(["ip", *shlex.split(command)], check=True)


def find_postgres_directory():
    """Return the directory of the newest installed PostgreSQL server binaries."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb_path = debian_paths[-1] if debian_paths else shutil.which("initdb")
    assert initdb_path, "PostgreSQL is not installed."
    return Path(initdb_path).parent


class SimulatedNode:
    """A node with a separate network address, host name, process table, shared memory and disk.

    Attributes:
        address: The node's IP address.
        disk_path: The mount point of the disk inside the node. All nodes use the same path for different disks.
    """

    def __init__(self, root_directory, name, environment):
        self.address = NODE_ADDRESSES[name]
        self.disk_path = root_directory / "disk"
        self._backing_directory = root_directory / name
        self._backing_directory.mkdir()
        self._backing_directory.chmod(0o777)  # PostgreSQL runs as another user.
        (self._backing_directory / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.disk_path),
            "TMPDIR": str(self.disk_path),
            **environment,
        }
        init_script = f"""
            hostname {name}
            ip link set lo up
            mount -t tmpfs tmpfs /dev/shm
            mount --bind {self._backing_directory} {self.disk_path}
            mount --bind {root_directory}/hosts /etc/hosts
            echo ready
            while sleep 999; do :; done
        """
        self._unshare_process = psutil.Popen(
            ["unshare", *_NAMESPACE_FLAGS, "--fork", "--mount-proc", "--kill-child", "bash", "-ec", init_script],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        assert self._unshare_process.stdout.readline(), self._unshare_process.stderr.read()
        (self._init_process,) = self._unshare_process.children()
        self._connect_to_bridge()

    def _connect_to_bridge(self):
        interface = f"veth{self.address.rpartition('.')[2]}"
        run_ip_command(f"link add {interface} type veth peer name eth0 netns {self._init_process.pid}")
        run_ip_command(f"link set {interface} master {BRIDGE_NAME} up")
        assert self.run("sh", "-ec", f"ip addr add {self.address}/24 dev eth0; ip link set eth0 up") == 0

    def start(self, *command, extra_environment=None):
        """Start `command` on this node with `extra_environment`, and return its process."""
        enter_node = ["nsenter", "--target", str(self._init_process.pid), *_NAMESPACE_FLAGS]
        with (self._backing_directory / "output.log").open("a") as log_file:
            return psutil.Popen(
                [*enter_node, "env", f"--chdir={self.disk_path}", *map(str, command)],
                env=self._environment | (extra_environment or {}),
                stdout=log_file,
                stderr=log_file,
            )

    def run(self, *command):
        """Run `command` on this node and return its exit code."""
        return self.start(*command).wait()

    def find_processes(self, text):
        """Return this node's processes whose command line contains `text`."""
        namespace = os.readlink(f"/proc/{self._init_process.pid}/ns/pid")
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace and text in " ".join(process.cmdline()):
                    processes.append(process)
        return processes

    def power_off(self):
        """Kill all of this node's processes at once."""
        with suppress(psutil.NoSuchProcess):
            self._init_process.kill()


class StorageProxy:
    """A TCP proxy that injects faults between the nodes and the S3 server at `storage_address`.

    Attributes:
        reject_requests: While true, every request gets a 503 response.
        rejected_count: The number of such responses.
        block_checkpoint_uploads: While true, a checkpoint upload blocks midway. Afterwards its connection is closed.
        upload_blocked: An event that is set when an upload blocks.
    """

    BLOCK_AFTER_BYTES = 2**19

    def __init__(self, storage_address):
        self.reject_requests = False
        self.rejected_count = 0
        self.block_checkpoint_uploads = False
        self.upload_blocked = threading.Event()
        self._storage_address = storage_address
        self._server = socket.create_server((BRIDGE_ADDRESS, S3_PORT))
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        while True:
            client, _ = self._server.accept()
            storage = socket.create_connection((self._storage_address, S3_PORT))
            for connection in (client, storage):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for arguments in ((self._forward_requests, client, storage), (self._forward_responses, storage, client)):
                threading.Thread(target=self._forward_and_close, args=arguments, daemon=True).start()

    @staticmethod
    def _forward_and_close(forward, source, target):
        with suppress(OSError):
            forward(source, target)
        for connection in (source, target):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        source.close()

    @staticmethod
    def _forward_responses(storage, client):
        while data := storage.recv(2**16):
            client.sendall(data)

    def _forward_requests(self, client, storage):
        is_checkpoint_upload = False
        uploaded_bytes = 0
        while data := client.recv(2**16):
            if request_line := re.match(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP", data):
                if self.reject_requests:
                    self.rejected_count += 1
                    client.sendall(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                    return
                method, path = request_line.groups()
                is_checkpoint_upload = method == b"PUT" and b"/checkpoints/" in path
                uploaded_bytes = 0
            if self.block_checkpoint_uploads and is_checkpoint_upload:
                uploaded_bytes += len(data)
                if uploaded_bytes > self.BLOCK_AFTER_BYTES:
                    self.upload_blocked.set()
                    wait_until(lambda: not self.block_checkpoint_uploads)
                    return
            storage.sendall(data)


class SimulatedCluster:
    """The compose services, each on a `SimulatedNode` with its disk under `directory`.

    It changes the network interfaces and /etc/hosts, so the test process must run in separate namespaces.

    Attributes:
        secrets: The random value of each of `SECRET_VARIABLES`.
        services: The service definitions from compose.yaml, by name.
        nodes: Every node that has been started, by host name.
        workers: The Ray worker nodes that are powered on.
        storage_proxy: The `StorageProxy` that the host name "storage" resolves to, after `start`.
    """

    def __init__(self, directory):
        self.directory = directory
        self.secrets = {name: secrets.token_hex(16) for name in SECRET_VARIABLES}
        self.services = json.loads(render_compose_config(self.secrets).stdout)["services"]
        self.nodes = {}
        self.workers = []
        self.storage_proxy = None
        (directory / "disk").mkdir()
        addresses = {"localhost": "127.0.0.1", **NODE_ADDRESSES, "storage": BRIDGE_ADDRESS}
        (directory / "hosts").write_text("".join(f"{address} {name}\n" for name, address in addresses.items()))
        subprocess.run(["mount", "--bind", directory / "hosts", "/etc/hosts"], check=True)
        run_ip_command("link set lo up")
        run_ip_command(f"link add {BRIDGE_NAME} type bridge")
        run_ip_command(f"addr add {BRIDGE_ADDRESS}/24 dev {BRIDGE_NAME}")
        run_ip_command(f"link set {BRIDGE_NAME} up")

    def start(self):
        """Start all services and two workers, and wait until they are healthy."""
        self._start_postgres()
        self._start_storage()
        self._start_ray_head()
        self._wait_until_healthy("storage")
        self.storage_proxy = StorageProxy(self.nodes["storage"].address)
        assert self._create_node("mlflow").run(*self.services["bucket"]["command"]) == 0
        self._wait_until_healthy("postgres")
        self.start_mlflow()
        self._wait_until_healthy("ray-head")
        self.add_workers(2)
        self._wait_until_healthy("mlflow")

    def start_mlflow(self):
        """Start the MLflow server, without waiting for it."""
        self.nodes["mlflow"].start(*self.services["mlflow"]["command"])

    def add_workers(self, count):
        """Start `count` new worker nodes with one CPU each, and wait until they are healthy."""
        names = [name for name in WORKER_NAMES if name not in self.nodes][:count]
        for name in names:
            worker = self._create_node(name)
            worker.start(*self.services["ray-worker"]["command"], "--num-cpus=1")
            self.workers.append(worker)
        for name in names:
            self._wait_until_healthy(name)

    def power_off_worker(self, index):
        """Power off `workers[index]` and remove it from that list."""
        self.workers.pop(index).power_off()

    def close(self):
        """Power off all nodes."""
        for node in self.nodes.values():
            node.power_off()

    def _get_service(self, node_name):
        return self.services["ray-worker" if node_name in WORKER_NAMES else node_name]

    def _create_node(self, name):
        environment = read_image_environment() | self._get_service(name)["environment"]
        self.nodes[name] = SimulatedNode(self.directory, name, environment)
        return self.nodes[name]

    def _wait_until_healthy(self, name):
        """Run the service's compose health check on node `name` every second until it passes."""
        _, *health_check = self._get_service(name)["healthcheck"]["test"]
        command = ["sh", "-c", 'sleep 1; "$@" 2>/dev/null', "sh", *health_check]
        wait_until(lambda: self.nodes[name].run(*command) == 0, timeout_seconds=180)

    def _start_storage(self):
        node = self._create_node("storage")
        arguments = [argument.replace("/data", str(node.disk_path)) for argument in self.services["storage"]["command"]]
        node.start("weed", *arguments)

    def _start_ray_head(self):
        # With these, Ray detects a dead node after 20 seconds instead of 65.
        short_timeouts = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
        self._create_node("ray-head").start(*self.services["ray-head"]["command"], extra_environment=short_timeouts)

    def _start_postgres(self):
        """Initialize and start PostgreSQL as its Docker image does, under an unprivileged user as it requires."""
        script = f"""
            PATH={find_postgres_directory()}:$PATH
            initdb -U "$POSTGRES_USER" --pwfile=<(echo "$POSTGRES_PASSWORD") --auth-host=scram-sha-256 -E UTF8 -N data
            echo "host all all all scram-sha-256" >> data/pg_hba.conf
            echo "CREATE DATABASE $POSTGRES_USER" | postgres --single -D data postgres
            exec postgres -D data -h '*' -k .
        """
        drop_privileges = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        self._create_node("postgres").start(*drop_privileges, "bash", "-ec", script)
