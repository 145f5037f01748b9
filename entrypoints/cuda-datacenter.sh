#!/bin/sh
set -eu
trap 'exit 75' TERM INT

# RDMA pins memory.
# shellcheck disable=SC3045 # dash has these options
ulimit -S -l "$(ulimit -H -l)"

# shellcheck source=entrypoints/start.inc.sh
. /opt/trainer/bin/start.inc.sh
