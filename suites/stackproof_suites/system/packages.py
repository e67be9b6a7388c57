"""The installed Python packages, read from their files. Python 3.6 has no library for that."""

import csv
import email.parser
import os
import pathlib
import re
import sys
from typing import Dict, List, NamedTuple

_METADATA_FOLDER = re.compile(r"([\w.]+?)(?:-([^-\s]+)\S*)?\.(?:dist|egg)-info")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Distribution(NamedTuple):
    name: str
    version: str  # empty for a source folder that is used in place
    metadata: str  # the path of its folder of metadata

    @property
    def site(self) -> str:
        """Return the folder on sys.path that holds it."""
        return os.path.dirname(self.metadata)

    def _text(self, name: str) -> str:
        try:
            return pathlib.Path(self.metadata, name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def requirements(self) -> List[str]:
        headers = email.parser.HeaderParser().parsestr(self._text("METADATA") or self._text("PKG-INFO"))
        of_an_egg = self._text("requires.txt").partition("\n[")[0].splitlines()  # the sections are for extras
        return headers.get_all("Requires-Dist") or [line for line in of_an_egg if line[:1].isalnum()]

    def files(self) -> List[str]:
        """Return its files, as paths from `site`. An egg lists none."""
        return [row[0] for row in csv.reader(self._text("RECORD").splitlines()) if row]

    def top_level_names(self) -> List[str]:
        return self._text("top_level.txt").split()


def installed() -> Dict[str, Distribution]:
    """Return the distributions by name. Of two with one name, Python takes the one that is earlier on its path."""
    by_name: Dict[str, Distribution] = {}
    for site in filter(os.path.isdir, sys.path):
        for match in filter(None, map(_METADATA_FOLDER.fullmatch, sorted(os.listdir(site)))):
            name = canonical(match.group(1))
            by_name.setdefault(name, Distribution(name, match.group(2) or "", os.path.join(site, match.group(0))))
    return by_name
