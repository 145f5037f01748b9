"""The project as it is shipped: its lock, its layers of imports, and its packages."""

import re
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from helpers import ROOT, manifest
from packaging.requirements import Requirement

LAYERS = ["cli", "pipelines", "engine", "export", "data", "models", "runs", "host", "settings"]


def test_imports_point_down_the_layers():
    for depth, layer in enumerate(LAYERS):
        for path in (ROOT / "src/trainer" / layer).rglob("*.py"):
            imported = set(re.findall(r"from trainer\.(\w+)", path.read_text(encoding="utf-8")))
            assert imported <= set(LAYERS[depth:]), path


def test_the_lock_hashes_every_pin_and_meets_the_requirements():
    pins = (ROOT / "docker/cpu-lowmem.lock").read_text().replace("\\\n", "").splitlines()
    assert [
        pin for pin in pins if not re.fullmatch(r"\S+==\S+( +--hash=sha256:\w{64})+", pin)
    ] == []
    versions = dict(pin.split()[0].split("==") for pin in pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        assert versions[needed.name] in needed.specifier


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_demo(tmp_path, source):
    def run(*args):
        ran = subprocess.run(list(map(str, args)), cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", package)
    # Borrow the dependencies. A folder that a .pth file adds brings no editable install with it.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in run("env/bin/python", "-c", "import trainer; print(trainer.__file__)")
    assert "A sample" in run("env/bin/trainer", "gpt", "--preset", "demo", "--max-steps", 20)
    assert manifest(tmp_path / "runs/gpt")["status"] == "finished"
