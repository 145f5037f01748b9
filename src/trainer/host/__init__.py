"""The machine: container limits, devices, volumes and signals."""
