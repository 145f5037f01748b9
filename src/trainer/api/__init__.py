"""The Python API. Each call is a command, which runs in a child process."""
