# A CPU, and no compiler.
device: cpu
compile: false
