"""A metric or a reward that is a function, as the FILE.py:NAME that a command takes.

One that can be imported is named where it is. One from a notebook or a script is written out as
source, with the values and the other functions that it uses. So the run's record covers all of it,
the command line can replay it, and nothing is pickled.
"""

import ast
import dis
import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trainer.api.files import keeping
from trainer.errors import InputError

_HEADER = '''"""Written by trainer, from a function that was passed in Python."""

from importlib import import_module as _module
'''
_REMEDY = "Put the function in a .py file, with what it needs, and import it from there."

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def function_spec(function: Callable[..., Any], unnamed: str) -> str:
    """The function's FILE.py:NAME or MODULE:NAME. A lambda gets the name `unnamed`."""
    if _is_importable(function):
        module = sys.modules[function.__module__]
        is_file = not module.__package__ and str(module.__file__).endswith(".py")
        return f"{module.__file__ if is_file else module.__name__}:{function.__qualname__}"
    name = getattr(getattr(function, "func", function), "__name__", "")
    name = name if name.isidentifier() else unnamed
    source = _Source(name)
    last_line = f"{name} = {source.expression(function, name)}\n"
    with keeping() as written:
        text = "\n\n".join([_HEADER, *source.makers, last_line])
        (written.folder / "function.py").write_text(text, encoding="utf-8")
    return f"{written.folder / 'function.py'}:{name}"


class _Source:
    """Writes values as expressions. Each function gets a maker, which is its scope."""

    def __init__(self, name: str) -> None:
        self.makers: list[str] = []
        self._name = name
        self._under_way: list[FunctionType] = []

    def expression(self, value: Any, name: str) -> str:
        """An expression that makes an equal value. `name` is what the function calls it."""
        each, kind = functools.partial(self.expression, name=name), type(value)
        if value is None or kind in (bool, int, str, bytes, range):
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if kind in (list, tuple, set, frozenset):
            items = [*map(each, value)]
            items = items if kind in (list, tuple) else sorted(items)
            return f"{kind.__name__}([{', '.join(items)}])"
        if kind is dict:
            return "{" + ", ".join(f"{each(key)}: {each(own)}" for key, own in value.items()) + "}"
        if kind is re.Pattern:
            return f"_module('re').compile({value.pattern!r}, {value.flags})"
        if isinstance(value, PurePath):
            return f"_module('pathlib').Path({str(value)!r})"
        if kind is functools.partial:
            parts = each(value.func), f"*{each(value.args)}", f"**{each(value.keywords)}"
            return f"_module('functools').partial({', '.join(parts)})"
        if isinstance(value, ModuleType) and value.__name__ != "__main__":
            return f"_module({value.__name__!r})"
        if _is_importable(value):
            return f"_module({value.__module__!r}).{value.__qualname__}"
        if kind is FunctionType and value not in self._under_way:
            return self._made(value)
        what = "calls it back" if kind is FunctionType else f"is a {kind.__name__}"
        uses = f"{self._name} uses {name}, which" if name != self._name else name
        raise InputError(f"{uses} {what}, and cannot be passed to the run's process.", _REMEDY)

    def _made(self, function: FunctionType) -> str:
        self._under_way.append(function)
        node, code, lines = _definition(function), function.__code__, []
        attributes = {name for inner in _codes(code) for name in inner.co_names}
        for name, value in _uses(function).items():
            if value is not function or name != code.co_name:
                lines.append(f"{name} = {self.expression(value, name)}")
            if isinstance(value, ModuleType):  # as after `import scipy.stats`
                inner = sorted(sys.modules.keys() & {f"{value.__name__}.{a}" for a in attributes})
                lines += [f"_module({own!r})" for own in inner]
        made = "_function" if isinstance(node, ast.Lambda) else node.name
        lines.append(("_function = " if isinstance(node, ast.Lambda) else "") + ast.unparse(node))
        for key in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, key):
                lines.append(f"{made}.{key} = {self.expression(defaults, 'a default value')}")
        self._under_way.pop()
        maker = f"_make_{len(self.makers) + 1}"
        body = ast.parse("\n".join([*lines, f"return {made}"])).body
        outer = ast.parse(f"def {maker}(): pass").body[0]
        outer.body = body  # type: ignore[attr-defined]
        self.makers.append(ast.unparse(outer) + "\n")
        return f"{maker}()"


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "__main__")
    if module is None or module.__name__ == "__main__":
        return False
    parts = str(getattr(value, "__qualname__", "")).split(".")
    found: object = module
    for part in parts:
        found = getattr(found, part, None)
    return found is value or (inspect.ismethod(value) and found == value)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _uses(function: FunctionType) -> dict[str, Any]:
    """The values of the names that a function takes from its module and from around it."""
    steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
    if stored := [step.argval for step in steps if step.opname == "STORE_GLOBAL"]:
        raise InputError(
            f"{function.__name__} sets the global {stored[0]}, but runs in another process.",
            "Return scores only. `on_step` sees them in this one.",
        )
    names = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return used | {name: cell.cell_contents for name, cell in cells}


def _definition(function: FunctionType) -> Definition:
    """A function's syntax tree, less what was evaluated when it was defined."""
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        tree = ast.parse("")
    found = [node for node in ast.walk(tree) if isinstance(node, Definition) and _is_of(node, code)]
    if not found:
        raise InputError(f"The source of {function.__name__} cannot be found.", _REMEDY)
    node = found[-1]  # of lambdas within each other, the innermost that holds all its code
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if not isinstance(node, ast.Lambda):
        node.decorator_list, node.returns = [], None
    return node


def _is_of(node: Definition, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first = min(own.lineno for own in (node, *node.decorator_list))
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    # A line may have several. Code knows where each of its instructions came from.
    starts = [(line, start) for line, _, start, end in code.co_positions() if line and start != end]
    body = node.body
    span = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    holds_all = all(span[0] <= (line, start or 0) <= span[1] for line, start in starts)
    return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and holds_all
