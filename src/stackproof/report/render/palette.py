"""Each stack's colour, which it keeps throughout. Its number carries the same, for readers without colour."""

import colorsys

# Okabe and Ito's, which colour-blind readers can tell apart, less the two that vanish on white or on black.
COLOURS = ("#1f83c6", "#d55e00", "#009e73", "#cc79a7", "#c98a00", "#56b4e9", "#8a8a8a")
# As SVG paths from a marker's middle: a circle, a square, a triangle and a diamond.
_MARKERS = ("m-2.4,0a2.4,2.4 0 1 0 4.8,0a2.4,2.4 0 1 0-4.8,0", "m-2,-2h4v4h-4z", "m0,-3l3,5h-6z", "m0,-3l3,3-3,3-3,-3z")
_DASHES = ("none", "6 3", "7 3 2 3", "2 3")
PHASES = {
    "import": "#9aa3ad",
    "rendezvous": "#7b6fd0",
    "first-collective": "#3aa6a6",
    "work": "#8fae4f",
    "teardown": "#b58a62",
}
_GOLDEN_TURN = 0.381966


def marker(place: int) -> str:
    return _MARKERS[place % len(_MARKERS)]


def dashes(place: int) -> str:
    """Return a dash pattern for lines without markers, since stacks that agree lie on top of each other."""
    return _DASHES[place % len(_DASHES)]


def colour(place: int) -> str:
    if place < len(COLOURS):
        return COLOURS[place]
    parts = colorsys.hls_to_rgb(place * _GOLDEN_TURN % 1, 0.45 + place % 2 * 0.1, 0.6)
    return "#" + "".join(f"{round(part * 255):02x}" for part in parts)
