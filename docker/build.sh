#!/usr/bin/env bash
# Builds trainer:NAME. Further arguments go to the engine's build command.
set -euo pipefail
cd "$(dirname "$0")/.."

name=${1:?Name an image, such as cpu-lowmem}
shift
if [[ ! -f docker/$name.Dockerfile ]]; then
    echo "There is no image $name. Choose from: $(basename -s .Dockerfile docker/*.Dockerfile)" >&2
    exit 2
fi
engine=$(docker/engine.sh)

options=(
    --file "docker/$name.Dockerfile"
    --tag "${TAG:-trainer:$name}"
    --build-arg "VERSION=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' src/trainer/__init__.py)"
    --build-arg "COMMIT=$(git describe --always --dirty --abbrev=40 --exclude '*' 2>/dev/null || echo unknown)"
)
if [[ -n ${BASE_IMAGE:-} ]]; then
    options+=(--build-arg "BASE_IMAGE=$BASE_IMAGE")
fi
# What pip is told on this machine holds in the build too.
if [[ $name == cpu-* ]] && compgen -G "${PIP_FIND_LINKS:-/nonexistent}/torch-*+cpu-*.whl" >/dev/null; then
    options+=(--build-context "wheels=$PIP_FIND_LINKS" --build-arg TORCH_WHEELS=/wheels)
fi
if [[ -f ${PIP_CERT:-} ]]; then
    options+=(--secret "id=ca-bundle,src=$PIP_CERT" --network host)
fi
# No layer holds the time of the build, so that equal sources give one digest.
if [[ $engine == *podman ]]; then
    options+=(--timestamp 0)
else
    options+=(--build-arg SOURCE_DATE_EPOCH=0)
fi
exec "$engine" build "${options[@]}" "$@" .
