#!/usr/bin/env bash
# Renews the hash-locked requirements. Arguments, such as --upgrade, go to uv.
set -euo pipefail
cd "$(dirname "$0")/.."

lock=docker/cpu-lowmem.lock
wheels=${PIP_FIND_LINKS:-$(sed -n 's/^ARG TORCH_WHEELS=//p' docker/cpu-lowmem.Dockerfile)}
uv pip compile pyproject.toml docker/cpu-lowmem.in --quiet --output-file "$lock" \
    --generate-hashes --no-header --no-annotate --only-binary :all: --find-links "$wheels" \
    --python-version 3.11 --python-platform x86_64-manylinux_2_28 "$@"

# uv writes no hash for a wheel that it finds in a folder.
if grep -qx 'torch==[^ ]*' "$lock"; then
    version=$(sed -n 's/^torch==//p' "$lock")
    hash=$(sha256sum "$wheels/torch-$version"-cp311-*x86_64.whl | cut -d ' ' -f 1)
    sed -i "s/^torch==.*/& \\\\\n    --hash=sha256:$hash/" "$lock"
fi
