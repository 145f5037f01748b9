# One GeForce card.
device: cuda
compile: true
