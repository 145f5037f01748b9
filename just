#!/usr/bin/env bash
# Makes .venv when it is missing or stale, then runs the justfile. Needs only Python 3.11 or newer.
set -euo pipefail
cd "$(dirname "$0")"

stamp=.venv/.made-from
wanted=$({ pwd; cat pyproject.toml docker/cuda-consumer.lock; } | cksum)

find_python() {
    for candidate in ${PYTHON:-python3.11 python3 python3.12 python3.13 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "trainer needs Python 3.11 or newer. Install one, or name it in PYTHON." >&2
    exit 2
}

if [[ ! -x .venv/bin/python || $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Setting up .venv, which takes a few minutes the first time." >&2
    python=$(find_python)
    # A moved environment still points at its old place.
    if [[ $(cat .venv/.place 2>/dev/null) != "$PWD" || ! -x .venv/bin/python ]]; then
        "$python" -m venv --clear .venv
        pwd > .venv/.place
    fi
    # The images' versions, with whichever build of torch suits this machine.
    sed -n 's/^\([a-z][^ +]*\).*/\1/p' docker/cuda-consumer.lock > .venv/constraints.txt
    if [[ $(uname) == Linux && -z ${PIP_FIND_LINKS:-} ]] && ! command -v nvidia-smi >/dev/null; then
        PIP_FIND_LINKS=$(sed -n 's/^ARG TORCH_WHEELS=//p' docker/cpu-lowmem.Dockerfile)
        export PIP_FIND_LINKS
    fi
    .venv/bin/python -m pip install --quiet --constraint .venv/constraints.txt --editable '.[dev]' >&2
    echo "$wanted" > "$stamp"
fi

PATH="$PWD/.venv/bin:$PATH" exec .venv/bin/just "$@"
