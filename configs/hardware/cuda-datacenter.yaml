# Every GPU in sight: A100, H100 and later.
device: cuda
compile: true
processes: auto
