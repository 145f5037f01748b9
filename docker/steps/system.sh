#!/bin/sh
# Installs Python and these further Debian packages, and leaves nothing that holds a time.
set -eu

export DEBIAN_FRONTEND=noninteractive SOURCE_DATE_EPOCH=0
apt-get update
# tcmalloc holds far less freed memory than glibc's allocator.
apt-get install --yes --no-install-recommends ca-certificates libtcmalloc-minimal4 python3 "$@"
apt-get clean
rm -rf /var/lib/apt/lists/* /var/log/apt /var/log/*.log /var/cache/ldconfig/aux-cache
mkdir -p /data /output /cache
chmod 1777 /output /cache
