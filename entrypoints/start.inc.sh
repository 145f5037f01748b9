# shellcheck shell=sh
# How every entrypoint ends: it becomes the trainer. With no command, that runs TRAINER_PIPELINE.
export LD_PRELOAD="libtcmalloc_minimal.so.4${LD_PRELOAD:+ $LD_PRELOAD}"
export TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD=1099511627776

# Process 1 loses a signal that has no handler yet. Blocked, it waits until the trainer listens.
# -P keeps the working directory, which may be a volume, off the import path.
exec env --block-signal=TERM,INT /opt/venv/bin/python -P -m trainer "$@"
