"""Finds the catalogue's signs in logs, and ranks the causes that they show."""

import functools
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import re2

from stackproof.diagnose import log_text
from stackproof.diagnose.catalogue import Diagnosis, Sign, catalogue
from stackproof.diagnose.log_text import Piece

KEPT_HITS = 5
# Matches of one sign that are examined. Past that it is no longer searched for, so a flood costs no time.
MOST_MATCHES = 2000
SHOWN_LINES = 3
GAP = ".{0,400}?"
EXCEPTION = "{exception}"
_CLOCK = re.compile(rb"(\d\d)-?(\d\d)[ T](\d\d):(\d\d):(\d\d(?:[.,]\d+)?)")


def _expand(pattern: str) -> str:
    markers = catalogue().markers
    return re.sub(r"\{([a-z_]+)\}", lambda found: f"(?:{markers[found[1]]})", pattern).replace(" ", "")


@functools.cache
def _exact(pattern: str) -> re.Pattern[bytes]:
    return re.compile(_expand(pattern).replace("...", GAP).encode())


@functools.cache
def _signs() -> list[Sign]:
    """Those of the causes, and one for each pattern that they depend on."""
    own = [sign for cause in catalogue().causes.values() for sign in cause.signs]
    beside = [EXCEPTION, *(text for sign in own for text in (*sign.beside, sign.unless) if text)]
    return list(dict.fromkeys([*own, *(Sign(text=text) for text in beside)]))


@functools.lru_cache(maxsize=4)
def _filter(signs: tuple[Sign, ...]) -> re2.Set:
    """One pass that says which signs a piece may hold. It looks only at what comes before a gap."""
    options = re2.Options()
    options.encoding, options.max_mem = re2.Options.Encoding.LATIN1, 32 << 20
    found = re2.Set.SearchSet(options)
    for sign in signs:
        found.Add("|".join(_openings(_expand(sign.text))).encode())
    found.Compile()
    return found


def _openings(pattern: str) -> Iterator[str]:
    """Each alternative of a pattern, up to its first gap."""
    depth, start = 0, 0
    for token in re.finditer(r"\\.|\[(?:\\.|[^\]])*\]|[()|]|$", pattern):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] in ("|", "") and not depth:
            yield pattern[start : token.start()].partition("...")[0]
            start = token.end()


def _clock(line: bytes) -> float | None:
    """Seconds into the year, roughly, by the time stamp of NCCL, torch or Python's logging."""
    found = _CLOCK.search(line[:200])
    if not found:
        return None
    month, day, hour, minute, second = (float(part.replace(b",", b".")) for part in found.groups())
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second


def _silence_before(piece: Piece, index: int) -> float:
    stamps = [stamp for line in piece.lines[max(index - 3, 0) : index + 1] if (stamp := _clock(line)) is not None]
    return stamps[-1] - stamps[-2] if len(stamps) > 1 else 0


def _holds(sign: Sign, match: re.Match[bytes], piece: Piece) -> bool:
    for pair, wanted in ((sign.below, True), (sign.reaches, False)):
        if pair and (int(match[pair[0]]) < int(match[pair[1]])) != wanted:
            return False
    return not sign.gap_s or _silence_before(piece, piece.line_at(match.start())) >= sign.gap_s


@dataclass(frozen=True, order=True)
class Hit:
    log: int
    line: int
    text: str
    clock: float | None = field(compare=False)


class Reader:
    """Takes the logs of one job in turn. Where they have no time stamps, the earlier log counts as the earlier."""

    def __init__(self) -> None:
        self.lines = 0
        self._logs = 0
        self._hits: dict[Sign, list[Hit]] = defaultdict(list)
        self._matches: dict[Sign, int] = defaultdict(int)
        self._at_end: set[Sign] = set()

    def _search(self, piece: Piece, name: str) -> None:
        wanted = tuple(s for s in _signs() if len(self._hits[s]) < KEPT_HITS and self._matches[s] < MOST_MATCHES)
        for sign in (wanted[index] for index in _filter(wanted).Match(piece.squeezed) or ()):
            hits = self._hits[sign]
            for match in _exact(sign.text).finditer(piece.squeezed):
                self._matches[sign] += 1
                if match.end() > piece.fresh_from and _holds(sign, match, piece):
                    index = piece.line_at(match.start())
                    place = f"{name}:{piece.first_line + index}: " if name else ""
                    text = place + piece.shown(*match.span())
                    hits.append(Hit(self._logs, piece.first_line + index, text, _clock(piece.lines[index])))
                if len(hits) == KEPT_HITS:
                    break

    def read(self, stream: io.BufferedIOBase, name: str = "") -> None:
        piece = None
        for piece in log_text.pieces(stream):
            self._search(piece, name)
        self._logs += 1
        if piece:
            self.lines += piece.first_line + len(piece.data.rstrip().splitlines()) - 1
            ending = piece.squeezed[-2000:]
            self._at_end.update(s for s in _signs() if s.last and _exact(f"(?:{s.text}){s.last}$").search(ending))

    def _shows(self, sign: Sign) -> bool:
        def seen(text: str) -> bool:
            return bool(self._hits[Sign(text=text)])

        if len(self._hits[sign]) < sign.times or (sign.last and sign not in self._at_end):
            return False
        return all(map(seen, sign.beside)) and not (sign.unless and seen(sign.unless))

    def causes(self) -> list[Diagnosis]:
        """The best first: proofs before hints, and among equals the earliest."""
        shown = {name: [s for s in cause.signs if self._shows(s)] for name, cause in catalogue().causes.items()}
        shown = {name: signs for name, signs in shown.items() if signs}
        first = {name: min(self._hits[sign][0] for sign in signs) for name, signs in shown.items()}
        follows = {name: all(sign.consequence for sign in signs) for name, signs in shown.items()}
        crash = self._hits[Sign(text=EXCEPTION)][:1]
        timed = all(hit.clock is not None for hit in first.values())
        found = {}
        for name, signs in shown.items():
            others = [other for other in shown if other != name and not follows[other]]
            explained = follows[name] and bool(others or crash)
            definite = not explained and not all(sign.likely for sign in signs)
            if explained and not any(not sign.likely for sign in signs):
                continue
            lines = {hit.line: hit.text for hit in sorted(h for sign in signs for h in self._hits[sign][:2])}
            evidence = list(dict.fromkeys(lines.values()))[:SHOWN_LINES]
            evidence += [f"Another failure may be behind it: {hit.text}" for hit in crash if explained]
            order = (not definite, follows[name], first[name].clock if timed else 0, first[name])
            found[order, name] = Diagnosis(name, definite, tuple(evidence))
        return [found[key] for key in sorted(found)]


def causes_in(texts: Iterable[str]) -> list[Diagnosis]:
    reader = Reader()
    for text in texts:
        reader.read(io.BytesIO(text.encode(errors="replace")))
    return reader.causes()
