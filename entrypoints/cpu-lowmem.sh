#!/bin/sh
set -eu
trap 'exit 75' TERM INT

# shellcheck source=entrypoints/start.inc.sh
. /opt/trainer/bin/start.inc.sh
