# shellcheck shell=bash
# Source this where there is no Docker engine and no registry. It sets up podman, and a base image
# made from the host's apt sources. That holds the host's resolver file, so it is for tests only.
export CONTAINER_ENGINE=podman
export CONTAINERS_CONF=$PWD/.ci/containers.conf
export BASE_IMAGE=localhost/trainer-test-base:bookworm

if ! podman image exists "$BASE_IMAGE"; then
    sources=/etc/apt/sources.list.d/debian.sources
    [[ -f $sources ]] || sources=/etc/apt/sources.list
    mmdebstrap --quiet --variant=minbase --include=ca-certificates bookworm - "$sources" |
        podman import --quiet - "$BASE_IMAGE"
fi
