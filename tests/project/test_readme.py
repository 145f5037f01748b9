"""The README's commands as they stand. test_image.py runs the first `docker run`."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import IMAGES, ROOT, manifest, pairs, program, prose, readme_commands, write_jsonl


@pytest.mark.readme
def test_from_text_to_a_sample_and_from_a_table_to_an_adapter_in_llama_cpp(trainer, tmp_path):
    checks = trainer("doctor", "--json", "--out", tmp_path).json["checks"]
    if not any(check["facts"].get("reachable") for check in checks):
        pytest.skip("needs the hub")
    (tmp_path / "book.txt").write_text(prose(20_000).replace("\n\n", "\n\nIt was "))
    records = (ROOT / "src/trainer/data/records/lighthouse.jsonl").read_text().splitlines()[:8]
    with (tmp_path / "questions.csv").open("w", newline="") as file:
        rows = [json.loads(record).values() for record in records]
        csv.writer(file).writerows([("question", "answer"), *rows])
    write_jsonl(tmp_path / "pairs.jsonl", pairs(4))
    folders = [Path(sys.executable).parent, Path(program("llama-cli")).parent, os.environ["PATH"]]
    own = [line for line in readme_commands() if not line.startswith(("./just", "docker"))]
    ran = subprocess.run(
        ["bash", "-euxc", "\n".join(own)],
        cwd=tmp_path,
        env=os.environ | {"PATH": os.pathsep.join(map(str, folders))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert re.search(
        r"^It was (the|a|cat|dog|sat|ran|on|under|mat|tree|café|42)\b", ran.stdout, re.M
    )
    assert re.search(r"> Who are you\?\s+\S", ran.stdout)  # llama.cpp's answer
    assert "kind: Job" in ran.stdout
    assert {manifest(run)["status"] for run in tmp_path.glob("runs/*")} == {"finished"}


def test_each_docker_command_names_an_image_and_settings_that_resolve(trainer):
    """`trainer k8s` checks a pipeline's settings, and needs no data, model or GPU for that."""
    commands = [shlex.split(line) for line in readme_commands() if line.startswith("docker run")]
    assert commands
    for words in commands:
        (image,) = {f"trainer:{name}" for name in IMAGES} & set(words)
        trainer("k8s", *words[words.index(image) + 1 :], "--image", image)


def test_each_recipe_and_each_link_that_the_docs_name_exists():
    recipes = re.findall(r"^([\w-]+).*:", (ROOT / "justfile").read_text(), re.MULTILINE)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text()
        assert set(re.findall(r"\./just\s+([\w-]+)", text)) <= set(recipes), page
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / (name or page.name)
            assert target.exists(), (page, name)
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, (page, name, anchor)
