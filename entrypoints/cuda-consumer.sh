#!/bin/sh
set -eu
trap 'exit 75' TERM INT

# Passes of many sizes would otherwise fragment the memory of a small card.
export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF-expandable_segments:True}"

# shellcheck source=entrypoints/start.inc.sh
. /opt/trainer/bin/start.inc.sh
