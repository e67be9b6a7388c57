"""A copy of this stackproof that runs on any Linux image: with its Python, its packages and its C library."""

import functools
import hashlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import uv
from packaging.requirements import Requirement

import stackproof_suites
from stackproof.errors import HarnessFault, UsageError
from stackproof.system import children, paths

LAUNCHER = "bin/stackproof"
PACKAGES = Path("packages")
SYSTEM = Path("system")
LIMIT_S = 300
_UNUSED_IN_PYTHON = re.compile(
    r"(test|idlelib|tkinter|turtledemo|ensurepip|lib2to3|site-packages|dist-packages|config-[^/]*)/"
    r"|sitecustomize\.py|lib-dynload/(_tkinter|_test|_curses|readline|_dbm|_gdbm|nis|xx)"
)
# direct_url.json says where a package came from, and may hold a login.
_UNUSED_IN_PACKAGES = re.compile(r"^\.\./|^kubernetes/aio/|/tests/|__pycache__|direct_url\.json$|\.pyi$")
_LIBRARY = re.compile(r"\.so(\.|$)")


def _files_under(folder: Path) -> Iterator[tuple[str, Path]]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in ("__pycache__", "site-packages")]
        for path in (Path(parent, name) for name in names):
            yield str(path.relative_to(folder)), path


def dependencies() -> list[metadata.Distribution]:
    """Return every package that stackproof needs, directly or not."""
    packages: dict[str, metadata.Distribution] = {}
    waiting = [Requirement("stackproof")]
    seen = set()
    while waiting:
        wanted = waiting.pop()
        package = metadata.distribution(wanted.name)
        packages[package.name] = package
        for extra in {"", *wanted.extras}:
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                needs = map(Requirement, package.requires or [])
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return [package for name, package in sorted(packages.items()) if name != "stackproof"]


def _python() -> dict[Path, Path]:
    library = Path(sys.platlibdir, f"python{sysconfig.get_python_version()}")
    files = {Path("bin/python3"): Path(sys.executable).resolve()}
    for name, path in _files_under(Path(os.__file__).parent):
        if not _UNUSED_IN_PYTHON.match(name) and path.exists():
            files[library / name] = path
    return files


def _packages() -> dict[Path, Path]:
    files: dict[Path, Path] = {}
    for package in dependencies():
        if not package.files:
            raise UsageError(f"{package.name} was not installed by pip or uv, so it cannot be copied. Use a venv.")
        kept = (file for file in package.files if not _UNUSED_IN_PACKAGES.search(str(file)))
        files |= {PACKAGES / file: Path(file.locate()) for file in kept}
    # By their folders, since an editable install lists none of their files.
    for folder in (Path(__file__).parents[1], Path(stackproof_suites.__file__).parent):
        files |= {PACKAGES / folder.name / name: path for name, path in _files_under(folder)}
    files |= {PACKAGES / "stackproof/_images" / name: path for name, path in _files_under(paths.IMAGES)}
    for file in metadata.files("stackproof") or []:
        if file.name == "METADATA":
            files[PACKAGES / file] = Path(file.locate())
    programs = filter(None, (uv.find_uv_bin(), paths.py_spy()))
    return files | {PACKAGES / "bin" / Path(program).name: Path(program) for program in programs}


def _system_libraries(files: dict[Path, Path]) -> dict[Path, Path]:
    """Return the libraries of this host that the files load, with the loader itself."""
    binaries = [str(path) for name, path in files.items() if _LIBRARY.search(name.name) or name.name == "python3"]
    listing = children.run(["ldd", *binaries], LIMIT_S).stdout
    copied = {os.path.realpath(path) for path in binaries}
    libraries = {}
    for name, path in set(re.findall(r"(?m)^\t(\S+) => (/.*) \(0x", listing)):
        if os.path.realpath(path) not in copied:
            libraries[SYSTEM / Path(name).name] = Path(path)
    loader = re.search(r"(?m)^\t(/\S+)(?: => .*)? \(0x", listing)
    if not loader or SYSTEM / "libc.so.6" not in libraries:
        raise UsageError("--standalone copies this Python, and needs one that uses glibc. Build on another host.")
    # Older releases of glibc load these by name, to look up users and hosts.
    for path in libraries[SYSTEM / "libc.so.6"].parent.glob("libnss_*.so.2"):
        if path.name in ("libnss_files.so.2", "libnss_dns.so.2"):
            libraries[SYSTEM / path.name] = path
    return libraries | {SYSTEM / "ld.so": Path(loader[1])}


@functools.cache
def files() -> dict[Path, Path]:
    """Map each file's place in the copy to its place on this host."""
    copied = _python() | _packages()
    scripts = {Path(LAUNCHER): paths.IMAGES / "standalone.sh", PACKAGES / "__main__.py": paths.IMAGES / "standalone.py"}
    return copied | _system_libraries(copied) | scripts


def digest() -> str:
    """Return a hash that changes when stackproof or anything that it runs on does."""
    facts = [(str(name), path.stat().st_size, path.stat().st_mtime) for name, path in sorted(files().items())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def copy_to(folder: Path) -> None:
    for name, path in files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, folder / name)
    (folder / LAUNCHER).chmod(0o755)
    # Python finds its own files by this folder.
    (folder / sys.platlibdir / f"python{sysconfig.get_python_version()}" / "lib-dynload").mkdir(exist_ok=True)
    # An image's files cannot be written, so without this each run would compile numpy and scipy again.
    compiled = children.run([str(folder / LAUNCHER), "--compile"], LIMIT_S)
    if compiled.returncode:
        raise HarnessFault(f"the copy of stackproof does not run: {children.failure(compiled.stderr.splitlines())}")
