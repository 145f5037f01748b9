"""The rules of docs/architecture.md that can be read off the source."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from helpers import ROOT, imports_in

from trainer.pipelines.registry import PIPELINES

SOURCE = ROOT / "src/trainer"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
LAYERS = [
    *("api", "__main__", "cli", "tools", "launch", "pipelines", "planning", "engine", "checkpoint"),
    *("objectives", "optim", "generation", "export", "data", "distributed", "models", "reporting"),
    *("runs", "storage", "host", "settings", "progress", "units", "errors"),
]
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in SOURCE.rglob("*.py")
    if path.name != "__init__.py"
}


def imports_of(tree):
    """The modules of ours that a file imports: at its top, in a function, or only for types."""
    names = set()
    for module, taken in imports_in(tree):
        names |= {module, *(f"{module}.{name}" for name in taken)}
    return {module for module in MODULES if f"trainer.{module}" in names}


def branches_on(names, tree):
    """The lines that compare something with one of these strings, or look something up by one."""
    lines = []
    for node in ast.walk(tree):
        match node:
            case ast.Compare() | ast.MatchValue():
                parts = list(ast.walk(node))
            case ast.Dict():
                parts = node.keys
            case ast.Subscript():
                parts = [node.slice]
            case _:
                parts = []
        lines += [part.lineno for part in parts if getattr(part, "value", None) in names]
    return lines


def test_imports_point_down_the_layers():
    def depth(module):
        return LAYERS.index(module.partition(".")[0])

    upward = [
        (module, imported)
        for module, tree in MODULES.items()
        for imported in imports_of(tree)
        if depth(imported) < depth(module)
    ]
    assert upward == []


def test_no_files_import_each_other_in_a_cycle():
    graph = {module: imports_of(tree) for module, tree in MODULES.items()}
    assert "cli.terminal" in graph["cli.output"]  # which it imports inside a method
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "code",
    ['a == "lora"', 'a in ("gpt", "x")', '{"sft": 1}', 'a["gpt"]', 'match a:\n case "sft": 1'],
)
def test_a_branch_on_a_name_is_found(code):
    assert branches_on(list(PIPELINES), ast.parse(code))


def test_no_code_branches_on_a_pipelines_name():
    found = {module: branches_on(list(PIPELINES), tree) for module, tree in MODULES.items()}
    assert {module: lines for module, lines in found.items() if lines} == {}


def test_no_code_guesses_which_settings_it_has():
    guess = re.compile(r"(get|has)attr\([\w.]*(settings|task), ['\"]")
    assert [module for module, tree in MODULES.items() if guess.search(ast.unparse(tree))] == []


def test_the_command_line_loads_no_numerical_library():
    """Those libraries read thread counts from variables that are set after flags are parsed."""
    code = "import sys, trainer.cli.app; print(*{'numpy', 'torch', 'tokenizers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_the_architecture_page_lists_the_layers_in_order_and_names_only_files_that_exist():
    listed = re.findall(r"^  (\w+)/ ", ARCHITECTURE, re.MULTILINE)
    assert listed == [layer for layer in LAYERS if (SOURCE / layer).is_dir()]
    files = re.findall(r"`([a-z_]+/[a-z_/]+\.py)`", ARCHITECTURE)
    assert files
    assert [
        name for name in files if not ((SOURCE / name).exists() or (ROOT / name).exists())
    ] == []
