"""Writes small installed packages, each with one way to load or to fail."""

import subprocess
from pathlib import Path


def install(site, name, code="", requires=("torch",), version="1.0", files=()):
    """Write a package and its metadata into a folder. `files` are further files of it, which are there already."""
    module = name.replace("-", "_")
    Path(site, module).mkdir(parents=True, exist_ok=True)
    Path(site, module, "__init__.py").write_text(code)
    metadata = Path(site, f"{module}-{version}.dist-info")
    metadata.mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
    (metadata / "METADATA").write_text("\n".join(lines) + "\n")
    (metadata / "RECORD").write_text("".join(f"{file},,\n" for file in (f"{module}/__init__.py", *files)))


def compile_library(path, source="", needs="libc10.so"):
    """Compile a library that links against one of this name. A stand-in supplies the name, and is then removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stand_in = path.with_name("stand-in")
    compiler = ["g++", "-shared", "-fPIC", "-x", "c++", "-"]
    subprocess.run([*compiler, f"-Wl,-soname,{needs}", "-o", stand_in], input=b"", check=True)
    linked = ["-x", "none", "-Wl,--no-as-needed", stand_in, "-o", path]
    subprocess.run([*compiler, *linked], input=source.encode(), check=True)
    stand_in.unlink()


# It reads a variable that no release of torch has.
FOR_ANOTHER_TORCH = "namespace c10 { extern int renamed_long_ago; } int read() { return c10::renamed_long_ago; }"
