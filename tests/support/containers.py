"""A container engine: Docker where one runs, or else podman with a base image made here."""

import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support.processes import wait_until

ROOT = Path(__file__).parents[2]
_LOCAL_BASE = "mixfeed-test-base:1"
# The default runtime and limits are refused where the machine is itself a container.
_PODMAN_SETTINGS = """
[engine]
runtime = "runc"
[containers]
default_ulimits = ["nofile=16384:16384", "nproc=16384:16384"]
"""


class Engine(NamedTuple):
    command: str
    build_flags: list[str]
    redis_image: str

    def run_in(self, container, *command):
        """Not through the API, where podman keeps a process for minutes after each command."""
        command = [self.command, "exec", container.id, *command]
        return subprocess.run(command, capture_output=True, text=True)

    @contextmanager
    def built(self, image, folder):
        """Build the Dockerfile, with the package index and the authorities that this pip uses."""
        authorities = _pip_setting("cert") or ssl.get_default_verify_paths().cafile
        secrets, settings = {"pip.conf": folder / "pip.conf"}, ["[global]", "timeout = 180"]
        if authorities:
            secrets["ca.pem"] = authorities
            settings.append("cert = /run/secrets/ca.pem")
        if index := _pip_setting("index-url"):
            settings.append(f"index-url = {index}")
        secrets["pip.conf"].write_text("\n".join(settings))
        flags = [f"--secret=id={name},src={path}" for name, path in secrets.items()]
        subprocess.run(
            [self.command, "build", *self.build_flags, *flags, "--tag", image, ROOT], check=True
        )
        try:
            yield image
        finally:
            subprocess.run([self.command, "rmi", image], check=True)


@contextmanager
def container_engine():
    """Point testcontainers at an engine, and only for the while."""
    if shutil.which("docker") and _succeeds("docker", "info"):
        # Not the tag that the other tests look for, or pulling it would change their Redis.
        yield Engine("docker", [], "redis:8-alpine")
        return
    # Not in pytest's folders, whose paths can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        settings, socket = Path(folder, "containers.conf"), f"unix://{folder}/podman.sock"
        settings.write_text(_PODMAN_SETTINGS)
        os.environ.update(CONTAINERS_CONF=str(settings), DOCKER_HOST=socket)
        os.environ.update(TESTCONTAINERS_RYUK_DISABLED="true")  # its image is in a registry
        subprocess.run([ROOT / "scripts/prepare-podman.sh", _LOCAL_BASE], check=True)
        with subprocess.Popen(["podman", "system", "service", "--time=0", socket]) as service:
            try:
                wait_until(lambda: _succeeds("podman", "--url", socket, "version"), 120)
                # Podman's own image format has no health checks.
                flags = ["--format=docker", "--network=host", "--layers=false", "--force-rm"]
                yield Engine(
                    "podman", [*flags, f"--build-arg=BASE_IMAGE={_LOCAL_BASE}"], _LOCAL_BASE
                )
            finally:
                service.terminate()


def _succeeds(*command):
    return not subprocess.run(command, capture_output=True).returncode


def _pip_setting(name):
    command = [sys.executable, "-m", "pip", "config", "get", f"global.{name}"]
    return (
        os.environ.get(f"PIP_{name.upper().replace('-', '_')}")
        or subprocess.run(command, capture_output=True, text=True).stdout.strip()
    )
