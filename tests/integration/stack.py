"""docker-compose.yml as a project of its own, whose containers are started, and given jobs, one by one."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trustme

from .engine import BUILD_DEADLINE_S, CHECKOUT, DEADLINE_S, compose_tools, docker, inspect, run

RANKS = range(4)
DAEMONS = [f"daemon{rank}" for rank in RANKS]
CLIENTS = [f"client{rank}" for rank in RANKS]
SIDECAR_RANKS = (0, 1)


def wait_until(condition, what, timeout_s=DEADLINE_S):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.2)


class Command:
    """One that runs in the background."""

    def __init__(self, command, log, env=None):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env)

    @property
    def output(self):
        return self._log.read_text()

    def hear(self, text, count=1, timeout_s=DEADLINE_S):
        wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None, repr(text), timeout_s)
        assert self.output.count(text) >= count, self.output

    def finish(self, exit_code=0):
        assert self.process.wait(DEADLINE_S) == exit_code, self.output
        return self.output

    def close(self):
        self.process.kill()
        self.process.wait()


class Project(contextlib.ExitStack):
    """The file as it is. Closing removes the project's containers, network and volumes."""

    def __init__(self, image, tool=None):
        super().__init__()
        self.name = f"hcomm-test-{secrets.token_hex(4)}"
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._tool = [*(tool or compose_tools()[0]).split(), "-p", self.name, "-f", CHECKOUT / "docker-compose.yml"]
        self._env = {**os.environ, **image.build_arguments, "HCOMM_IMAGE": image.tag}
        self.callback(self.compose, "down", "--volumes", "--timeout=0")

    def compose(self, *arguments):
        return run(*self._tool, *arguments, env=self._env, timeout_s=BUILD_DEADLINE_S)

    def compose_in_background(self, *arguments):
        return self._in_background(*self._tool, *arguments)

    def container(self, service):
        labels = [f"project={self.name}", f"service={service}"]
        return docker("ps", "--all", "--quiet", *(f"--filter=label=com.docker.compose.{label}" for label in labels))

    def state(self, service):
        return inspect(self.container(service))["State"]

    def logs(self, service, *options):
        command = ["docker", "logs", *options, self.container(service)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=30).stdout

    def _in_background(self, *command):
        return self.enter_context(
            contextlib.closing(Command(command, self.folder / f"{secrets.token_hex(4)}.log", self._env))
        )


class Stack(Project):
    """Here the clients idle until they are given a command, and nothing waits for a health check."""

    def __init__(self, image, *, tls=False, one_socket_volume=False):
        super().__init__(image)
        self.network = f"{self.name}_ranks"
        self._tls, self._one_socket_volume = tls, one_socket_volume

    def create(self):
        services = {name: self._changes_to(name, rank) for rank in RANKS for name in (DAEMONS[rank], CLIENTS[rank])}
        (self.folder / "override.json").write_text(json.dumps({"services": services}))
        self._tool += ["-f", self.folder / "override.json"]
        self._write_mounted_files()
        self.compose("up", "--no-start", "--no-build")
        docker("start", "--attach", self.container("token"))
        return self

    def start(self, *services):
        with ThreadPoolExecutor(len(services)) as threads:
            list(threads.map(self._start, services))
        return self

    def execute(self, service, *command, **variables):
        flags = [f"--env={name}={value}" for name, value in variables.items()]
        return self._in_background("docker", "exec", *flags, self.container(service), *command)

    def start_job(self, name, ranks=RANKS, **variables):
        """`name` is that of a function in job.py."""
        return [self.execute(CLIENTS[rank], "python", "/mounted/job.py", name, **variables) for rank in ranks]

    def address(self, service):
        return inspect(self.container(service))["NetworkSettings"]["Networks"][self.network]["IPAddress"]

    def disconnect(self, service):
        docker("network", "disconnect", self.network, self.container(service))

    def connect(self, service):
        """It gets the lowest free address, and its name only because that is asked for."""
        docker("network", "connect", "--alias", service, self.network, self.container(service))

    def _start(self, service):
        docker("start", self.container(service))
        if service in DAEMONS:
            since = f"--since={self.state(service)['StartedAt']}"
            wait_until(lambda: "daemon ready" in self.logs(service, since), f"{service} to be ready")

    def _changes_to(self, service, rank):
        changes = {
            "volumes": [f"{self.folder / 'mounted'}:/mounted:ro"],
            "environment": {"HCOMM_TLS": "/mounted/tls"} if self._tls else {},
            "dns": ["127.0.0.1"],  # The name of a stopped container must not be looked up outside.
            "healthcheck": {"interval": "1h"} if service in DAEMONS else {},
            "depends_on": {"token" if service in DAEMONS else DAEMONS[rank]: {"condition": "service_started"}},
        }
        if service in CLIENTS:
            changes["command"] = "sleep infinity"
        if self._one_socket_volume:
            socket = f"/run/hcomm/rank{rank}.sock"
            changes["volumes"].append("socket0:/run/hcomm")
            if service in DAEMONS:
                changes["command"] = f"hcomm daemon --socket {socket} --listen 0.0.0.0:7700"
                changes["environment"]["HCOMM_TOKEN_FILE"] = "/run/hcomm-token/token"
            else:
                changes["environment"]["HCOMM_DAEMON"] = f"unix:{socket}"
        return changes

    def _write_mounted_files(self):
        mounted = self.folder / "mounted"
        for folder in ("harness", "tls"):
            (mounted / folder).mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("job.py"), mounted)
        for name in ("arrays.py", "checker.py"):  # The rest of the harness needs pytest.
            shutil.copy(CHECKOUT / "tests/harness" / name, mounted / "harness")
        authority = trustme.CA()
        certificate = authority.issue_cert("hcomm")
        authority.cert_pem.write_to_path(mounted / "tls/ca.crt")
        certificate.cert_chain_pems[0].write_to_path(mounted / "tls/tls.crt")
        certificate.private_key_pem.write_to_path(mounted / "tls/tls.key")
        for path in (mounted, *mounted.rglob("*")):
            path.chmod(0o755)  # The containers' user is not ours.
