#!/usr/bin/env bash
# Renews the hash-locked requirements. Arguments, such as --upgrade, go to uv.
set -euo pipefail
cd "$(dirname "$0")/.."

compile() {
    uv pip compile pyproject.toml docker/versions.in --quiet --output-file "docker/$1.lock" \
        --generate-hashes --no-header --no-annotate --only-binary :all: \
        --python-version 3.11 --python-platform x86_64-manylinux_2_28 "${@:2}"
}

# Among these wheels the CPU build of torch outranks the usual one.
wheels=${PIP_FIND_LINKS:-$(sed -n 's/^ARG TORCH_WHEELS=//p' docker/cpu-lowmem.Dockerfile)}
lock=docker/cpu-lowmem.lock
compile cpu-lowmem --find-links "$wheels" "$@"
# uv writes no hash for a wheel that it finds in a folder.
if grep -qx 'torch==[^ ]*' "$lock"; then
    version=$(sed -n 's/^torch==//p' "$lock")
    hash=$(sha256sum "$wheels/torch-$version"-cp311-*x86_64.whl | cut -d ' ' -f 1)
    sed -i "s/^torch==.*/& \\\\\n    --hash=sha256:$hash/" "$lock"
fi

# Each lock follows those before it, so that all agree on the packages that they share.
shared=$(mktemp)
trap 'rm -f "$shared"' EXIT
for name in cuda-consumer cuda-datacenter; do
    sed -n 's/^\([a-z][^ +]*\).*/\1/p' "$lock" >> "$shared"
    compile "$name" --extra nf4 --constraint "$shared" "$@"
    lock=docker/$name.lock
done
