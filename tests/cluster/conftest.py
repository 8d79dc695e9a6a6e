"""A real S3 server on loopback, and two nodes made of namespaces. Each is started here and stopped at the end."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

SEAWEEDFS = Path(__file__).resolve().parents[2] / ".peers" / "seaweedfs"
KEY, SECRET = "test-key", "test-secret"
PORT_OPTIONS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def weed():
    """SeaweedFS's program: the one on PATH, or conda-forge's, installed beside the other peers."""
    program = shutil.which("weed") or SEAWEEDFS / "bin" / "weed"
    if not Path(program).exists():
        if not shutil.which("micromamba"):
            pytest.fail("These tests need SeaweedFS's `weed` on PATH, or `micromamba` to install it.")
        subprocess.run(
            ["micromamba", "create", "-y", "-q", "-p", SEAWEEDFS, "-c", "conda-forge", "seaweedfs"], check=True
        )
    return program


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's process. It has the bucket `tests`, and the environment points every S3 client at it."""
    import s3fs

    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(PORT_OPTIONS, free_ports(len(PORT_OPTIONS)), strict=True))
    options = ports | {
        "-ip": "127.0.0.1",
        "-ip.bind": "127.0.0.1",
        "-master.telemetry": "false",
        "-master.peers": "none",
        "-master.volumeSizeLimitMB": 1024,
        "-volume.max": 64,
        "-dir": ".",
        "-filer.localSocket": "filer.sock",
        "-s3.localSocket": "s3.sock",
        "-s3.config": "identities.json",
        "-s3.port.iceberg": 0,
    }
    command = [weed(), "server", "-s3", *(f"{name}={value}" for name, value in options.items())]

    with pytest.MonkeyPatch.context() as patch, open(folder / "log", "w") as log:
        # Nothing of the developer's own AWS set-up may apply, or the tests could reach a real account.
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "FSSPEC_CONFIG_DIR": str(folder / "no-config"),
        }.items():
            patch.setenv(name, value)
        patch.setattr("fsspec.spec.apply_config", lambda _, options: options)

        with running(command, cwd=folder, stdout=log, stderr=log) as server:
            deadline = time.monotonic() + 120
            while not _accepts(ports["-s3.port"]):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
                time.sleep(0.2)
            s3fs.S3FileSystem().call_s3("create_bucket", Bucket="tests")
            yield server
        shutil.rmtree(folder)


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Nodes:
    """Two hosts joined by one cable, with no other network. `local` is another of `disks` on each."""

    HOSTS = (("node0", "10.0.0.1"), ("node1", "10.0.0.2"))

    def __init__(self, folder, holders):
        self.shared, self.local, self.disks = folder / "shared", folder / "local", [folder / "disk0", folder / "disk1"]
        self._holders, self._port = holders, 29500
        for each in (self.shared, self.local, *self.disks):
            each.mkdir()
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in self.HOSTS))
        self._run(0, "ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", holders[1].pid)
        for node, (host, address) in enumerate(self.HOSTS):
            self._run(node, "hostname", host)
            self._run(node, "mount", "--bind", self.disks[node], self.local)
            self._run(node, "mount", "--bind", folder / "hosts", "/etc/hosts")
            self._run(node, "ip", "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                self._run(node, "ip", "link", "set", device, "up")

    def _on(self, node, *command):
        return list(map(str, ["nsenter", "--target", self._holders[node].pid, "--net", "--mount", "--uts", *command]))

    def _run(self, node, *command):
        subprocess.run(self._on(node, *command), check=True)

    def torchrun(self, *arguments):
        """Run one rank on each node. Return each torchrun's status, standard output and standard error."""
        self._port += 1
        meet = ("--nnodes=2", "--nproc-per-node=1", "--master-addr=node0", f"--master-port={self._port}")
        torchrun = (sys.executable, "-m", "torch.distributed.run", *meet)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options["env"] = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
        with contextlib.ExitStack() as stack:
            agents = [
                stack.enter_context(running(self._on(node, *torchrun, f"--node-rank={node}", *arguments), **options))
                for node in (0, 1)
            ]
            for agent in agents:
                stack.callback(_stop_workers, agent)
            outputs = [agent.communicate(timeout=400) for agent in agents]
        return [(agent.returncode, *output) for agent, output in zip(agents, outputs, strict=True)]


def _stop_workers(agent):
    agent.terminate()  # torchrun passes this on; it could not pass on a kill
    with contextlib.suppress(subprocess.TimeoutExpired):
        agent.wait(30)


@pytest.fixture(scope="session")
def nodes(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    # The namespaces have no names: they end with the process that holds them, which ends when its input closes.
    holder = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo ready; exec cat"]
    with contextlib.ExitStack() as stack:
        holders = [
            stack.enter_context(running(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) for _ in range(2)
        ]
        assert [each.stdout.readline() for each in holders] == [b"ready\n"] * 2, "unshare was refused"
        yield Nodes(tmp_path_factory.mktemp("nodes"), holders)
