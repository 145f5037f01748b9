set positional-arguments

# Without bytecode, each of the tests' many processes would compile the source again.
export PYTHONDONTWRITEBYTECODE := ""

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
    pytest --numprocesses 2 --dist worksteal "$@"

# Train rtx3090_8h at its real shape on the stand-in GPU, stop it and resume it; needs the books.
headline-test *args:
    pytest -m headline "$@"

# Run ruff on all code, mypy on the source and hadolint on the Dockerfiles.
lint:
    ruff check .
    ruff format --check .
    mypy
    hadolint docker/*.Dockerfile configs/examples/*.Dockerfile

# Build trainer:NAME with docker or podman.
image name *args:
    docker/build.sh "$@"

# Build all three images.
images *args:
    for name in cpu-lowmem cuda-consumer cuda-datacenter; do docker/build.sh "$name" "$@" || exit; done

# Test the built trainer:cpu-lowmem.
image-test *args:
    pytest --numprocesses 2 -m image "$@"

# Build all three images with no cache, test them, and build each again to compare digests.
images-check *args: (images "--no-cache" args)
    TEST_ALL_IMAGES=1 pytest -m image

# Generate the CUDA code of the compiled pipelines in the built trainer:cuda-consumer, with no GPU.
codegen-check *args:
    TEST_ALL_IMAGES=1 pytest -m image tests/project/test_cuda_images.py -k codegen "$@"

# Test several nodes, Kubernetes manifests, and the slower cases of many processes.
cluster-test *args:
    pytest --numprocesses 2 --dist worksteal -m cluster "$@"

# Run the further cases of slow tests, which CI leaves out.
thorough-test *args:
    pytest --numprocesses 2 --dist worksteal -m thorough "$@"

# Open results under transformers 4.57, which is installed once, in a cache folder.
compat-test *args:
    #!/usr/bin/env bash
    set -euo pipefail
    pins=tests/export/transformers-4.txt
    version=$({ python -VV; cat $pins; } | cksum | cut -d ' ' -f 1)
    folder=${XDG_CACHE_HOME:-$HOME/.cache}/trainer-test-programs/transformers-4-$version
    if [[ ! -d $folder ]]; then
        python -m pip install --quiet --no-deps --no-compile --upgrade --target "$folder.partial" -r $pins
        mv "$folder.partial" "$folder"
    fi
    TEST_TRANSFORMERS_4=$folder pytest -m compat tests/export "$@"

# Run the fault campaign against processes and the built trainer:cpu-lowmem; takes --seed N.
chaos *args:
    pytest --numprocesses 2 tests/chaos -m chaos "$@"

# Check --portable on emulated Intel and AMD processors; needs qemu-user.
portable-check *args:
    pytest --numprocesses 2 -m emulated "$@"

# Measure speed and memory beside the peers; FOLDER has the files that docs/performance.md names.
bench folder *args:
    python benchmarks/bench.py "$@"

# Test on a GPU, and measure speed and rates there; --device cpu is a small rehearsal.
gpu-check *args:
    python benchmarks/gpu_check.py "$@"

# Install the wheel and a git URL outside the checkout, and run the demo from each.
install-test *args:
    pytest -m install "$@"

# Run the README's commands and the notebook as they stand; needs the hub and llama.cpp.
readme-test *args:
    pytest -m readme "$@"

# Renew the images' locked requirements; --upgrade takes newer versions.
lock *args:
    docker/lock.sh "$@"

# Write docs/settings.md, and each Kubernetes example from the command in its first line.
reference:
    python -m trainer.cli.reference > docs/settings.md
    for file in configs/kubernetes/*.yaml; do line=$(head -n 1 "$file"); { echo "$line"; ${line#\# }; } > "$file"; done
