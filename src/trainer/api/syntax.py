"""Reading a live function: its syntax tree, and the values that it uses."""

import __future__

import ast
import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trainer.errors import InputError

REMEDY = "Put the function in a .py file, with what it needs, and import it from there."
_CONSTANTS = (bool, int, float, str, bytes, tuple)

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def values_used(function: FunctionType) -> dict[str, Any]:
    """The values of the names that a function takes from its module and from around it."""
    steps = [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]
    stored = [step.argval for step in steps if step.opname == "STORE_GLOBAL"]
    stored += [
        step.argval
        for step in dis.get_instructions(function)
        if step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
    ]
    if stored:
        raise InputError(
            f"{function.__name__} sets the outer variable {stored[0]}, but runs elsewhere.",
            "Return scores only. `on_step` sees them in this one.",
        )
    names = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return used | {name: cell.cell_contents for name, cell in cells}


def definition_of(function: FunctionType) -> Definition:
    """A function's syntax tree, less what was evaluated when it was defined."""
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        tree = ast.parse("")
    found = [node for node in ast.walk(tree) if isinstance(node, Definition) and _is_of(node, code)]
    if not found:
        raise InputError(f"The source of {function.__name__} cannot be found.", REMEDY)
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | (code.co_flags & __future__.annotations.compiler_flag)
    as_written = codes_in(compile(tree, code.co_filename, "exec", flags, dont_inherit=True))
    if _gist(code) not in (_gist(own) for own in as_written if own.co_name == code.co_name):
        raise InputError(
            f"{code.co_filename} has changed since {function.__name__} was defined.", REMEDY
        )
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


def _gist(code: CodeType) -> list[object]:
    """What an edit would change, less what differs when a notebook compiles the same source."""
    operations = ("BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP")
    return [
        (
            inner.co_names,
            [repr(own) for own in inner.co_consts if not isinstance(own, CodeType | frozenset)],
            [step.arg for step in dis.get_instructions(inner) if step.opname in operations],
        )
        for inner in codes_in(code)
    ]


def require_as_imported(module: ModuleType) -> None:
    """Refuse a module of the user's with a constant that another import would not give it."""
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or file.startswith((sys.prefix, sys.base_prefix)):
        return
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError):
        return  # the run's own import will say so
    nodes = list(ast.walk(tree))
    stored = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    for node in (node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if isinstance(target, ast.Name) and stored.count(target.id) == 1 and node.value:
            now = getattr(module, target.id, None)
            with suppress(ValueError, TypeError):
                if type(now) in _CONSTANTS and now != ast.literal_eval(node.value):
                    raise InputError(
                        f"{module.__name__}.{target.id} is not what {file} sets it to, and the "
                        "run's process imports that file anew.",
                        "Change the file and reload it, or pass the value with functools.partial.",
                    )
