set positional-arguments

# List the recipes.
default:
    @just --list --unsorted

# Make .venv, and nothing else.
setup:
    @echo "Ready. For the trainer command: source .venv/bin/activate"

# Train for about a minute on Python's own documentation, and print a sample.
demo *args:
    trainer gpt --preset demo --out runs/demo --overwrite "$@"

# Run the tests; arguments go to pytest.
test *args:
    pytest --numprocesses 2 "$@"

# Run ruff on all code, and mypy on the source.
lint:
    ruff check .
    ruff format --check .
    mypy

# Build trainer:NAME with docker or podman.
image name *args:
    docker/build.sh "$@"

# Test the built trainer:cpu-lowmem.
image-test *args:
    pytest -m image "$@"

# Install the wheel and a git URL outside the checkout, and run the demo from each.
install-test *args:
    pytest -m install "$@"

# Renew the image's locked requirements; --upgrade takes newer versions.
lock *args:
    docker/lock.sh "$@"

# Write docs/settings.md from the declarations.
reference:
    python -m trainer.cli.reference > docs/settings.md
