"""Finds the team's own checks in the text of their file. The file runs only inside a stack, never on the host."""

import ast
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from stackproof.errors import UsageError, suggest
from stackproof.system.text import read_text
from stackproof_suites.api import registry
from stackproof_suites.api.registry import Check
from stackproof_suites.protocol import SourceFile

LARGEST_BYTES = 1 << 20
# Lower case, because --only reads its patterns so.
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*/[a-z0-9][a-z0-9_.-]*")
_FLAGS = ("joined", "one_node", "trains")
_EXAMPLE = '@check("team/name", "The failure that it stands for")'
_GROUPS_OF_JOBS = ("watch", "workload")


@dataclass(frozen=True)
class OwnChecks:
    file: SourceFile
    checks: list[Check]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.file.text.encode()).hexdigest()


class _Mistake(Exception):
    def __init__(self, node: ast.expr | ast.stmt | ast.keyword, text: str) -> None:
        super().__init__(f"line {node.lineno}: {text}")


def _spellings(tree: ast.Module, function: str) -> set[str]:
    """Return how the file may refer to a function of the registry, given its imports."""
    known_as: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            known_as |= {f"{node.module}.{alias.name}": alias.asname or alias.name for alias in node.names}
        elif isinstance(node, ast.Import):
            known_as |= {alias.name: alias.asname or alias.name for alias in node.names}
    module = registry.__name__
    spellings = {known_as.get(f"{module}.{function}", "")}
    if module in known_as:
        spellings.add(f"{known_as[module]}.{function}")
    if f"{module}.*" in known_as:
        spellings.add(function)
    return spellings


def _literal(node: ast.expr, kind: type, what: str) -> object:
    if not (isinstance(node, ast.Constant) and isinstance(node.value, kind)):
        raise _Mistake(node, f"{what}, written out in place. The file is read without being run.")
    return node.value


def _option(keyword: ast.keyword, gpus: set[str]) -> object:
    value = keyword.value
    if keyword.arg in _FLAGS:
        return _literal(value, bool, f"{keyword.arg} must be True or False")
    if keyword.arg != "needs":
        raise _Mistake(
            keyword, f"@check has no option {keyword.arg!r}. {suggest(str(keyword.arg), [*_FLAGS, 'needs'])}"
        )
    if not (isinstance(value, ast.Call) and ast.unparse(value.func) in gpus and len(value.args) == 1):
        raise _Mistake(value, f"write it like needs=gpus(4), with gpus imported from {registry.__name__}.")
    return registry.gpus(int(str(_literal(value.args[0], int, "gpus takes a whole number"))))


def _name(node: ast.expr) -> str:
    name = str(_literal(node, str, "the name must be a string"))
    if not _NAME.fullmatch(name):
        raise _Mistake(node, f"{name!r} is not a name like team/all-gather. Use lower case, and one slash.")
    group = name.partition("/")[0]
    if group in _GROUPS_OF_JOBS or any(check.group == group for check in registry.all_checks().values()):
        raise _Mistake(node, f"the group {group}/ is stackproof's. Use one of your own, such as team/.")
    return name


def _declared(call: ast.Call, gpus: set[str]) -> Check:
    if len(call.args) != 2:
        raise _Mistake(call, f"@check takes a name and a description, as in {_EXAMPLE}.")
    stands_for = str(_literal(call.args[1], str, "the description must be a string"))
    options = {str(keyword.arg): _option(keyword, gpus) for keyword in call.keywords}
    return registry.stand_in(_name(call.args[0]), stands_for, **options)


def _yields(node: ast.AST) -> bool:
    """Tell whether a function is a generator. The functions inside it do not count."""
    inner = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.FunctionDef | ast.Lambda)]
    return any(isinstance(child, ast.Yield | ast.YieldFrom) or _yields(child) for child in inner)


def _check_function(function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    # Calling either would run none of its body, and so it would always pass.
    if isinstance(function, ast.AsyncFunctionDef) or _yields(function):
        raise _Mistake(function, f"{function.name} must be a plain function, without async or yield.")
    if not (function.args.args or function.args.posonlyargs or function.args.vararg):
        raise _Mistake(function, f"a check is given its rank, so write `def {function.name}(rank):`.")


def _checks(tree: ast.Module) -> list[Check]:
    spellings = _spellings(tree, "check")
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    decorated = {decorator: function for function in functions for decorator in function.decorator_list}
    for decorator in decorated:
        if ast.unparse(decorator) in spellings:
            raise _Mistake(decorator, f"@check takes a name and a description, as in {_EXAMPLE}.")
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in spellings]
    by_name: dict[str, Check] = {}
    for call in calls:
        if call not in decorated:
            raise _Mistake(call, "@check must be on a function at the top level. The file is read without being run.")
        _check_function(decorated[call])
        check = _declared(call, _spellings(tree, "gpus"))
        if check.name in by_name:
            raise _Mistake(call, f"two checks are called {check.name}. Rename one of them.")
        by_name[check.name] = check
    return list(by_name.values())


def read(path: Path) -> OwnChecks:
    """Return the checks that a file declares. Raise UsageError with the line of any mistake."""
    text = read_text(path, LARGEST_BYTES, "Is it the file of checks?")
    try:
        checks = _checks(ast.parse(text))
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno or 1}: this is not valid Python: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid Python: {error}.") from None
    except _Mistake as mistake:
        raise UsageError(f"{path}, {mistake}") from None
    if not checks:
        raise UsageError(
            f"{path} has no check. Import check from {registry.__name__}, and put {_EXAMPLE} on a function."
        )
    return OwnChecks(SourceFile(f"{path.stem}.py", text), checks)
