#!/bin/sh
# Prints the container engine to use: CONTAINER_ENGINE, else a running Docker, else podman.
if [ -n "${CONTAINER_ENGINE:-}" ]; then
    echo "$CONTAINER_ENGINE"
elif docker info >/dev/null 2>&1; then
    echo docker
elif command -v podman >/dev/null; then
    echo podman
else
    echo "Images need Docker, running and open to this user, or podman." >&2
    exit 2
fi
