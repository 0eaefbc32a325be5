"""What source code says of an attribute: whether it is drawn at random, given, or written as the env plays.

Two builds of an env may differ because the program was edited, or because it draws a value afresh each time. The
values alone cannot tell which. Code without source gives no hints.
"""

import ast
import inspect
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

_DRAWS = re.compile(r"random|rng|^rand(n|int|range|perm)?$|^(sample|choices?|uniform|gauss|uuid4|time|now|mkdtemp)$")
_PLAYING_METHODS = {"reset", "step", "step_async", "step_wait", "observation", "action", "reward"}
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))


def played_names(kinds: Iterable[type]) -> set[str]:
    """Return the attributes that these classes write in `step`, in `reset`, or in the methods that those call."""
    names: set[str] = set()
    for kind in kinds:
        reached = set(_PLAYING_METHODS)
        for _ in _methods(kind):
            playing = [method for method in _methods(kind) if method.name in reached]
            reached |= {name for method in playing for name in _called_on_self(method)}
        for method in _methods(kind):
            if method.name in reached:
                names |= {target.attr for target, _ in _writes(method) if isinstance(target, ast.Attribute)}
    return names


def names_filled_from_arguments(kind: type) -> set[str]:
    """Return the attributes that this class's constructor computes from its arguments, other than the wrapped env."""
    names: set[str] = set()
    for method in _methods(kind):
        if method.name == "__init__":
            parameters = {each.arg for each in (*method.args.args[1:], *method.args.kwonlyargs)} - {"env", "venv"}
            for target, value in _writes(method):
                used = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
                if isinstance(target, ast.Attribute) and used & parameters:
                    names.add(target.attr)
    return names


def drawn_names(kinds: Iterable[type], given: Collection[str], constant: Collection[str]) -> set[str]:
    """Return the attributes that these classes draw at random, or compute from such draws.

    :param given: Names that are known to be drawn
    :param constant: Names that are known not to be, whatever the code says
    """
    methods = [method for kind in kinds for method in _methods(kind) if method.name not in _PLAYING_METHODS]
    drawn, count = set(given) - set(constant), -1
    while count != len(drawn):
        count = len(drawn)
        for method in methods:
            drawn |= _drawn_in(method, drawn, constant)
    return drawn


def names_drawn_by_the_program() -> set[str]:
    """Return the names to which the running program gives a draw, as in `gym.make(..., desc=generate_random_map())`."""
    modules = [sys.modules["__main__"], *(inspect.getmodule(frame) for frame, _ in traceback.walk_stack(None))]
    own = {module for module in modules if not (getattr(module, "__file__", None) or "").startswith(_INSTALLED)}
    names: set[str] = set()
    for tree in map(_parse, own):
        names |= {_name(target) for target, value in _writes(tree) if _draws(value)}
        for node in ast.walk(tree):
            if isinstance(node, ast.keyword) and _draws(node.value):
                names.add(str(node.arg))
            elif isinstance(node, ast.Dict):
                pairs = zip(node.keys, node.values, strict=True)
                names |= {str(key.value) for key, value in pairs if isinstance(key, ast.Constant) and _draws(value)}
    return names


def _drawn_in(method: ast.FunctionDef, drawn: set[str], constant: Collection[str]) -> set[str]:
    """The attributes that one method fills from draws, and the method's own name if it returns one."""
    found, local = set(), set[str]()

    def is_drawn(value: ast.AST) -> bool:
        return _draws(value) or any(_name(node) in drawn or _name(node) in local for node in ast.walk(value))

    for target, value in _writes(method):
        if is_drawn(value) and _name(target) not in constant:
            (found if isinstance(target, ast.Attribute) else local).add(_name(target))
    if any(isinstance(node, ast.Return) and is_drawn(node) for node in ast.walk(method)):
        found.add(method.name)
    return found


def _writes(tree: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each variable or attribute that is assigned to or changed in place, with the expression that does it."""
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    for statement in sorted(statements, key=lambda node: node.lineno):
        match statement:
            case ast.Assign(targets=targets, value=value):
                pass
            case ast.AugAssign(target=target, value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                targets = [target]
            case ast.For(target=target, iter=value):
                targets = [target]
            case ast.Expr(ast.Call(ast.Attribute(value=owner, attr=method), args=arguments) as value):
                targets = arguments if method == "shuffle" else [owner]
            case _:
                continue
        yield from ((leaf, value) for target in targets for leaf in _leaves(target) if _name(leaf) != "self")


def _leaves(target: ast.AST) -> list[ast.AST]:
    if isinstance(target, ast.Tuple | ast.List):
        return [leaf for element in target.elts for leaf in _leaves(element)]
    if isinstance(target, ast.Subscript):
        return _leaves(target.value)
    return [target] if _name(target) else []


def _draws(value: ast.AST) -> bool:
    functions = [node.func for node in ast.walk(value) if isinstance(node, ast.Call)]
    is_deferred = isinstance(value, ast.Lambda)
    return not is_deferred and any(_DRAWS.search(_name(node)) for each in functions for node in ast.walk(each))


def _called_on_self(method: ast.FunctionDef) -> set[str]:
    return {node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute) and _name(node.value) == "self"}


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


@cache
def _methods(kind: type) -> list[ast.FunctionDef]:
    functions = [value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    return [node for function in functions for node in _parse(function).body if isinstance(node, ast.FunctionDef)]


def _parse(code: object) -> ast.Module:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")
