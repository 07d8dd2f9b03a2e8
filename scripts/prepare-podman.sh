#!/usr/bin/env bash
# For Debian with no Docker engine and no image registry: installs podman, and makes the image $1,
# with Python and Redis, from the machine's own mirror. Needs root. Does nothing the second time.
set -euo pipefail
image=$1
packages=(podman buildah runc debootstrap containernetworking-plugins iptables)

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "The container tests need a Docker engine, or else root on Debian." >&2
  exit 1
fi

if [ "$(dpkg-query --show --showformat='${db:Status-Status}\n' "${packages[@]}" 2>/dev/null |
  grep -cx installed)" != "${#packages[@]}" ]; then
  # Another repository may be out of reach. If Debian's is, the install says so.
  apt-get update -qq || true
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qq --yes \
    --no-install-recommends "${packages[@]}"
fi

podman image exists "$image" && exit

release=$(. /etc/os-release && echo "$VERSION_CODENAME")
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" | sed -n 1p)
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase --include=redis-server,python3,python3-venv,ca-certificates \
  "$release" "$root" "$mirror"
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
tar --create --one-file-system --directory "$root" . |
  podman import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - "$image"
