#!/bin/sh
set -eu
trap 'exit 75' TERM INT

# RDMA pins memory, and NCCL is silent about why it fails unless asked.
# shellcheck disable=SC3045 # dash has these options
ulimit -S -l "$(ulimit -H -l)"
export NCCL_DEBUG="${NCCL_DEBUG-WARN}"

# shellcheck source=entrypoints/start.inc.sh
. /opt/trainer/bin/start.inc.sh
