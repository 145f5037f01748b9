"""A metric or a reward that is a function, as the FILE.py:NAME that a command takes.

One that can be imported is named where it is. One from a notebook or a script is written out as
source, with the values and the other functions that it uses. So the run's record covers all of it,
the command line can replay it, and nothing is pickled.
"""

import ast
import functools
import inspect
import math
import random
import re
import sys
from collections.abc import Callable
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from trainer.api.files import keeping
from trainer.api.syntax import REMEDY, codes_in, definition_of, require_as_imported, values_used
from trainer.errors import InputError

FILE_NAME = "passed_function.py"
_HEADER = '''"""Written by trainer, from a function that was passed in Python."""

from importlib import import_module as _module
'''


def function_spec(function: Callable[..., Any], unnamed: str) -> str:
    """The function's FILE.py:NAME or MODULE:NAME. A lambda gets the name `unnamed`."""
    if _is_importable(function):
        require_as_imported(module := sys.modules[function.__module__])
        is_file = not module.__package__ and str(module.__file__).endswith(".py")
        return f"{module.__file__ if is_file else module.__name__}:{function.__qualname__}"
    name = getattr(getattr(function, "func", function), "__name__", "")
    name = name if name.isidentifier() else unnamed
    source = _Source(name)
    last_line = f"{name} = {source.expression(function, name)}\n"
    with keeping() as written:
        text = "\n\n".join([_HEADER, *source.makers, last_line])
        (written.folder / FILE_NAME).write_text(text, encoding="utf-8")
    return f"{written.folder / FILE_NAME}:{name}"


class _Source:
    """Writes values as expressions. Each function gets a maker, which is its scope."""

    def __init__(self, name: str) -> None:
        self.makers: list[str] = []
        self._name = name
        self._shared: dict[int, tuple[str, object]] = {}  # by id, with the value to keep that valid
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
            require_as_imported(value)
            return f"_module({value.__name__!r})"
        if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            return f"_module('numpy').{kind.__name__}({each(value.item())})"
        own_name = str(getattr(value, "__name__", ""))
        if getattr(random, own_name, None) is value:  # a method of that module's hidden generator
            return f"_module('random').{own_name}"
        if _is_importable(value):
            require_as_imported(sys.modules[value.__module__])
            return f"_module({value.__module__!r}).{value.__qualname__}"
        if kind is FunctionType and value not in self._under_way:
            return self._made(value)
        what = "calls it back" if kind is FunctionType else f"is a {kind.__name__}"
        uses = f"{self._name} uses {name}, which" if name != self._name else name
        raise InputError(f"{uses} {what}, and cannot be passed to the run's process.", REMEDY)

    def _once(self, value: Any, name: str) -> str:
        """The same, but a container that several functions use stays one."""
        if type(value) not in (list, dict, set):
            return self.expression(value, name)
        if id(value) not in self._shared:
            text = self.expression(value, name)
            self._shared[id(value)] = f"_value_{len(self._shared) + 1}", value
            self.makers.append(f"{self._shared[id(value)][0]} = {text}\n")
        return self._shared[id(value)][0]

    def _made(self, function: FunctionType) -> str:
        self._under_way.append(function)
        node, code, lines = definition_of(function), function.__code__, []
        attributes = {name for inner in codes_in(code) for name in inner.co_names}
        for name, value in values_used(function).items():
            if value is not function or name != code.co_name:
                lines.append(f"{name} = {self._once(value, name)}")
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
