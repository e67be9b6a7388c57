"""Finds the packages that need torch: by what their metadata requires, and by what their binaries link against."""

import importlib.util
import os
import re
import sys
from typing import Dict, Iterable, Iterator, List, NamedTuple, Set

from stackproof_suites.system import elf, packages
from stackproof_suites.system.packages import Distribution

_BINARY = re.compile(r"\.so(?:\.\d+)*$")
_LIBRARY_OF_TORCH = re.compile(r"lib(?:torch(?:_cpu|_cuda\w*|_python)?|c10(?:_cuda)?)\.so")
_EXTRA = re.compile(r"extra\s*==\s*['\"]([^'\"]*)")
# Folders of a source tree, which some packages install by mistake.
_NOT_FOR_IMPORT = re.compile(r"tests?|testing|docs?|examples?|benchmarks?|scripts|tools|build|csrc|third_party")


class Dependent(NamedTuple):
    """A package that needs torch."""

    name: str
    modules: List[str]
    binaries: List[str]  # the paths of those that link against torch
    requires: List[str]


def _name_in(requirement: str) -> str:
    return packages.canonical(re.split(r"[^\w.-]", requirement)[0])


def _usual_requirements(distribution: Distribution) -> List[str]:
    """Leave out the requirements of extras, but for an extra that is named after torch."""
    usual = []
    for requirement in distribution.requirements():
        extra = _EXTRA.search(requirement)
        if not extra or extra.group(1) in ("torch", "pytorch"):
            usual.append(requirement)
    return usual


def _needing_torch(requirements: Dict[str, List[str]]) -> Set[str]:
    """Return the packages that name torch, and those that cannot be installed without it, through any others."""
    unavoidable = {
        name: {_name_in(requirement) for requirement in required if not _EXTRA.search(requirement)}
        for name, required in requirements.items()
    }
    needing = ["torch"]
    for needed in needing:  # the list grows as it is walked
        needing += [name for name, required in unavoidable.items() if needed in required and name not in needing]
    naming = [name for name, required in requirements.items() if "torch" in map(_name_in, required)]
    return {*needing, *naming}


def _files_of(site: str, name: str) -> Iterator[str]:
    """Yield the files of one module or package, as paths from `site`. Only folders that are packages are entered."""
    path = os.path.join(site, name)
    if os.path.isfile(path):
        yield name
    elif os.path.isfile(os.path.join(path, "__init__.py")):
        for inner in sorted(os.listdir(path)):
            yield from _files_of(site, os.path.join(name, inner))


def _linked_against_torch(site: str, files: Iterable[str]) -> List[str]:
    binaries = [os.path.join(site, file) for file in files if _BINARY.search(file)]
    return [path for path in binaries if any(map(_LIBRARY_OF_TORCH.match, elf.needed_libraries(path)))]


def _modules(name: str, files: List[str]) -> List[str]:
    """Return what a user would import: the outermost packages, and the extensions beside them.

    Any other Python file at the top may be a script, so it is imported only if it has the package's own name.
    """
    folders = {os.path.dirname(file) for file in files if os.path.basename(file) == "__init__.py"}
    outermost = [folder for folder in folders if not any(folder.startswith(other + "/") for other in folders)]
    modules = {folder.replace("/", ".") for folder in outermost}
    for file in files:
        stem = file.partition(".")[0]
        is_extension = file.endswith(".so") and not stem.startswith("lib")
        if "/" not in file and (is_extension or (file.endswith(".py") and packages.canonical(stem) == name)):
            modules.add(stem)
    importable = [module for module in modules if all(part.isidentifier() for part in module.split("."))]
    return sorted(module for module in importable if not _NOT_FOR_IMPORT.fullmatch(module.partition(".")[0]))


def _from_its_source(distribution: Distribution, requires: List[str]) -> Dependent:
    """Describe a package that lists none of its modules, as one that is installed in editable mode."""
    names = distribution.top_level_names() or [distribution.name.replace("-", "_")]
    specs = [importlib.util.find_spec(name) for name in names if name.isidentifier()]
    modules, binaries = [], []
    for spec in filter(None, specs):
        for path in spec.submodule_search_locations or [spec.origin or ""]:
            site, entry = os.path.split(path)
            is_namespace = os.path.isdir(path) and not spec.has_location
            entries = [os.path.join(entry, inner) for inner in os.listdir(path)] if is_namespace else [entry]
            files = [file for name in entries for file in _files_of(site, name)]
            modules += _modules(distribution.name, files)
            binaries += _linked_against_torch(site, files)
    return Dependent(distribution.name, modules, binaries, requires)


def _without_metadata(claimed: Set[str]) -> Iterator[Dependent]:
    """Yield the extensions that were built in place or copied in. `claimed` has the names of all other modules."""
    for site in filter(os.path.isdir, sys.path):
        for entry in sorted(os.listdir(site)):
            name = entry.partition(".")[0]
            if name in claimed:
                continue
            files = list(_files_of(site, entry))
            binaries = _linked_against_torch(site, files)
            if binaries:
                claimed.add(name)
                yield Dependent(packages.canonical(name), _modules(name, files), binaries, [])


def dependents() -> List[Dependent]:
    installed = packages.installed()
    requirements = {name: _usual_requirements(distribution) for name, distribution in installed.items()}
    needing_torch = _needing_torch(requirements)
    claimed = {"torch"}
    chosen = []
    for name, distribution in sorted(installed.items()):
        files = distribution.files()
        claimed.update(re.split(r"[./]", file)[0] for file in files)
        if name == "torch":
            claimed.update(distribution.top_level_names())
            continue
        binaries = _linked_against_torch(distribution.site, files)
        if not binaries and name not in needing_torch:
            continue
        package = Dependent(name, _modules(name, files), binaries, requirements[name])
        if not (package.modules or binaries):
            package = _from_its_source(distribution, requirements[name])
        claimed.update(module.partition(".")[0] for module in package.modules)
        chosen.append(package)
    return [package for package in (*chosen, *_without_metadata(claimed)) if package.modules or package.binaries]
