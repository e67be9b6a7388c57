"""Writes docs/defects.md from the table of known defects."""

import os

from releases import proofs, versions
from stackproof.diagnose import defects
from support.harness import ROOT

PATH = ROOT / "docs" / "defects.md"
BACKENDS = {"cpu": "Gloo", "cuda": "NCCL"}
INTRODUCTION = """\
<!-- Written by `nox -s releases` from src/stackproof/diagnose/defects.toml. Edit that file. -->
# Known defects of torch

What each release of torch gets wrong, as far as stackproof's checks meet it. A few lines of plain torch prove each
defect: they fail on the releases that have it, and pass on the one that mends it.

A failed check is called a known defect only if it fails in just that way, on a release that has it. The report then
says so, and no experiment is spent on it. It is still a finding, unless
[the baseline shares it](results.md#a-fault-that-the-baseline-shares).

## By release

Unless the table says otherwise, the last patch of each minor release ran every check, on CPU and from 2.4 on
[pretend GPUs](../tests/pretend_gpus/README.md). There torch is real and CUDA and NCCL are stand-ins, so a defect of
NCCL itself or of a GPU kernel cannot be on this page.
"""


def _cell(version, device):
    if device not in versions.devices(version):
        return "not run"
    found = [each.id for each in defects.table() if device in each.devices and each.affects(version)]
    return ", ".join(f"[{name}](#{name})" for name in found) or "none found"


def _section(defect):
    mended = f"mended in {defect.mended_in}" if defect.mended_in else "not mended yet"
    links = [f"[Proof]({os.path.relpath(proofs.script(defect), PATH.parent)})"]
    links += [f"[upstream report]({defect.upstream})"] if defect.upstream else []
    return [
        f"### {defect.id}",
        "",
        defect.symptom,
        "",
        f"- From {defect.since}, {mended}. With {' and '.join(BACKENDS[device] for device in defect.devices)}.",
        f"- Shows in `{'`, `'.join(defect.checks)}`, as `{'` or `'.join(defect.outcomes)}`.",
        f"- {', '.join(links)}.",
        "",
    ]


def text():
    lines = [INTRODUCTION, "| torch | With NCCL | With Gloo, on CPU |", "|---|---|---|"]
    lines += [f"| {each} | {_cell(each, 'cuda')} | {_cell(each, 'cpu')} |" for each in versions.last_patches()]
    lines += ["", "## The defects", ""]
    return "\n".join([*lines, *(line for defect in defects.table() for line in _section(defect))])
