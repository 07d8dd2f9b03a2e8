"""Makes sure that the tests have a Redis, and installs one if they do not."""

import os
import shutil
import subprocess
import sys

from tests.support.redis_server import CONDA_PREFIX, IMAGE, executable, image_is_at_hand


def installers():
    """Yield (program, commands). Those that need no root, and change least, come first."""
    for conda in ("micromamba", "mamba", "conda"):
        channel = ["--override-channels", "--channel", "conda-forge"]
        yield (
            conda,
            [[conda, "create", "--yes", "--prefix", CONDA_PREFIX, *channel, "redis-server"]],
        )
    yield "brew", [["brew", "install", "redis"]]
    sudo = ["sudo"] if os.geteuid() and shutil.which("sudo") else []
    apt = [*sudo, "apt-get"]
    yield "apt-get", [[*apt, "update"], [*apt, "install", "--yes", "redis-server"]]
    yield "dnf", [[*sudo, "dnf", "install", "--assumeyes", "redis"]]


def main():
    if image_is_at_hand():
        print(f"Redis: the image {IMAGE}, through testcontainers")
        return 0
    for program, commands in installers():
        if not executable() and shutil.which(program):
            print(f"Installing Redis with {program}", flush=True)
            for command in commands:
                subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    if not executable():
        return f"The tests need Redis. Install redis-server, or run `docker pull {IMAGE}`."
    print(f"Redis: {executable()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
