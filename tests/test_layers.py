"""Imports run one way."""

import ast
import graphlib

from harness import ROOT

# A package or module may import those before it.
ORDER = (
    "errors units paths interrupts redact textfile progress children hardware locks migrations store recorder settings "
    "plan diagnose nccl_tests stacks runtimes leftovers doctor judge report publish run bisection cli __main__"
)


def imports(path):
    """Those that run when the module is loaded or called, and not those for the type checker alone."""
    tree = ast.parse(path.read_text())
    tree.body = [
        node for node in tree.body if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("stackproof"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_hosts_packages_import_only_those_before_them():
    places = {name: place for place, name in enumerate(ORDER.split())}
    for path in (ROOT / "src/stackproof").rglob("*.py"):
        own = path.relative_to(ROOT / "src/stackproof").parts[0].removesuffix(".py")
        for name in (name for name in imports(path) if name.startswith("stackproof.")):
            assert places[name.split(".")[1]] <= places[own], f"{path} imports {name}"


def test_no_modules_import_each_other_and_the_suites_never_import_the_host():
    paths = {
        ".".join(path.relative_to(ROOT / top).with_suffix("").parts): path
        for top in ("src", "suites")
        for path in (ROOT / top).rglob("*.py")
    }
    graph = {
        name: {m for each in imports(path) for m in (each, each.rpartition(".")[0]) if m in paths}
        for name, path in paths.items()
    }
    graphlib.TopologicalSorter(graph).prepare()
    assert not [
        name
        for name, used in graph.items()
        if name.startswith("stackproof_") and any(m.startswith("stackproof.") for m in used)
    ]
