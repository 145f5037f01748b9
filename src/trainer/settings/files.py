"""YAML files of settings: a user's own, and the presets and hardware profiles that we ship."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from trainer.errors import InputError, choices

MAX_FILE_BYTES = 1 << 20
_NULLS = ("", "~", "null", "Null", "NULL")
_LAYOUT = "Write one `name: value` on each line, such as `max_steps: 1000`."
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries configs/ inside the package; a checkout keeps it at the top.
_CONFIGS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent.parent) / "configs"
EXAMPLE_CATALOGUE = _CONFIGS / "examples" / "adapters.yaml"


@dataclass(frozen=True)
class Entry:
    """One value as a layer gave it, and where, for messages."""

    name: str
    text: str
    where: str
    nests: str = ""  # "list", "nested list" or "map", where the file gave one
    tree: str = ""  # and that as YAML on one line
    items: tuple[str, ...] = ()  # of a "list"
    written: str = ""  # the familiar name that it was translated from


def read_entries(path: Path) -> list[Entry]:
    """The `name: value` lines of a file. Values stay text, so YAML's own typing plays no part."""
    root = read_yaml(path, _LAYOUT)
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} does not hold settings.", _LAYOUT)
    return entries_of(root, path) if root else []


def read_yaml(path: Path, layout: str) -> yaml.Node | None:
    """Parse a YAML file into nodes. `layout` is the advice for a file that is not valid YAML."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large to be a settings file.")
    try:
        root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}.", layout) from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.", layout) from None
    return root


def entries_of(mapping: yaml.MappingNode, path: Path) -> list[Entry]:
    entries = []
    for key, value in mapping.value:
        line_of_key = f"{path}, line {key.start_mark.line + 1}"
        items = value.value if value.id == "sequence" else []
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{line_of_key}: a setting takes one value.", _LAYOUT)
        if is_null(value):
            continue
        text, nests = value.value, ""
        if not all(isinstance(node, yaml.ScalarNode) for node in items):
            text, nests = "", "nested list"
        elif value.id == "sequence":
            text, nests = ",".join(item.value for item in items), "list"
        elif value.id == "mapping":
            text, nests = yaml.serialize(value), "map"
        name = key.value.replace("-", "_")
        tree = _on_one_line(value) if nests else ""
        texts = tuple(item.value for item in items) if nests == "list" else ()
        entries.append(Entry(name, text, f"{line_of_key}: {key.value}", nests, tree, texts))
    return entries


def _on_one_line(node: yaml.CollectionNode) -> str:
    flowing = type(node)(node.tag, node.value, flow_style=True)
    return str(yaml.serialize(flowing, width=MAX_FILE_BYTES, allow_unicode=True)).strip()


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS


def presets(pipeline: str) -> dict[str, Path]:
    return _shipped(_CONFIGS / "presets" / pipeline)


def hardware_profiles() -> dict[str, Path]:
    return _shipped(_CONFIGS / "hardware")


def summary_line(path: Path) -> str:
    """The opening comment of a preset or profile, which says what it is for."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def pick(entry: Entry, available: dict[str, Path], what: str) -> Path:
    """The available file that an entry names. `what` is its kind, for the error."""
    if entry.text not in available:
        raise InputError(
            f"{entry.where}: there is no {what} named {entry.text!r}.",
            choices(entry.text, available),
        )
    return available[entry.text]


def _shipped(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
