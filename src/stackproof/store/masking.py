"""Masks the secrets in a run's documents, field by field.

A password may be a word such as "nvidia". Masking it in a name would break the name, and give the password away.
So the fields listed here keep their text. Any other field is free text, so a new one is masked until it is listed.
"""

import enum
import fnmatch
import functools
import re

from stackproof.system.redact import MASK, Redactor, is_secret, map_strings, masked_line, masked_name
from stackproof_suites.protocol import Json

# Each line is a place in run.json or in a record, and the fields there. `*` stands for any keys.
_NAMES = {
    # run.json
    "": "id started stackproof_version source device profile optional compared checks.* traits.* groups.*",
    "host": "name kernel user salt nodes gpus.name gpus.uuid gpus.driver",
    "stacks": "name ref against versions.*",
    "doctor": "check status stack",
    "accepted": "check stack cause verdict kind limit expires",
    "order": "config runtime base_image network device gpus profile only dtypes modes partition account container "
    "hosts hostfile context namespace registry",
    "config": "torch cuda nccl exclude.* base_image checks_file",
    "config.accept": "check stack cause verdict kind limit expires",
    "config.container": "mounts devices ipc network gpus",
    "config.slurm": "partition account container",
    "config.ssh": "hosts addresses.* engine",
    "config.kubernetes": "*",  # a patch that holds a secret is refused
    "config.workload": "name directory outputs *_pattern",
    # records.jsonl
    "prepared": "runtime target python packages torch_packages base base_digest image_id",
    "observed": "torch cuda python nccl_built nccl_loaded nccl_linkage libraries.* gpu_names driver interface fabric.* "
    "matmul_precision",
    "nodes.*": "nccl_loaded driver plugin gpus",
    "nccl_choices": "version plugin causes.id transports network algorithms.*",
    "samples": "api collective dtype mode",
    "rows": "collective dtype mode redop",
    "wrong": "phase",
    "evidence.ranks": "outcome phase state node timeline.marks groups.*.op recorded.*.op",
    "evidence.processes": "outcome phase state node timeline.marks",
    "evidence.log_causes": "id",
}
_RECORD_NAMES = "kind stack check outcome phase launcher network hosts cures side cause verdict run of_kind packages"
# Stacks as they were typed: names, and then variables, whose values are free text.
_SPECS = ("stacks.spec", "config.stacks", "config.baseline")
# Commands for a shell. Their options show which values are secret, even one too short to be looked for elsewhere.
_COMMANDS = re.compile(r"order\.workload|(?:config\.workload|workloads\..*)\.command")
_WITHOUT_A_VALUE = ("--no-kill",)
_SETTINGS = r"(?:env|arg|secret)\.\w+|name|torch|cuda|nccl|python|pip|requirements|context|target"
_BEFORE_SETTING = re.compile(rf"(?=,\s*(?:{_SETTINGS})\s*=)", re.IGNORECASE)
_VARIABLE = re.compile(r"(,\s*env\.(\w+)\s*=)(.*)", re.IGNORECASE | re.DOTALL)


@functools.lru_cache(maxsize=4096)
def is_name(field: str) -> bool:
    """Whether a field holds a name or one of a fixed set of words, and not free text."""
    patterns = _RECORD_NAMES.split()
    for place, names in _NAMES.items():
        patterns += [f"{place}.{name}".lstrip(".") for name in names.split()]
    return any(fnmatch.fnmatchcase(field, pattern) for pattern in patterns)


def masked_spec(spec: str, redactor: Redactor) -> str:
    """A stack as it was typed, with its variables masked and its names kept."""
    text = ""
    for part in _BEFORE_SETTING.split(spec):
        variable = _VARIABLE.fullmatch(part)
        if variable:
            assignment, name, value = variable.groups()
            text += assignment + (MASK if is_secret(name) else redactor.text(value))
        else:
            text += masked_name(part)
    return text


def _masked_text(field: str, text: str, redactor: Redactor) -> str:
    if is_name(field):
        return masked_name(text)
    return redactor.text(masked_line(text) if _COMMANDS.fullmatch(field) else text)


def _masked_options(words: list[str], redactor: Redactor) -> list[str]:
    """Flags and their values, each masked as the stored option of that name is."""
    safe = []
    remaining = iter(words)
    for flag in remaining:
        if flag in _WITHOUT_A_VALUE:
            safe.append(flag)
            continue
        value = next(remaining)
        field = "order." + flag.removeprefix("--").replace("-", "_")
        safe += [flag, _masked_text(field, value, redactor)]
    return safe


def masked(document: Json, redactor: Redactor) -> Json:
    """A manifest or a record as it may be stored."""

    def mask(field: str, text: str) -> str:
        if isinstance(text, enum.Enum):
            return text
        if field in _SPECS:
            return masked_spec(text, redactor)
        return _masked_text(field, text, redactor)

    stored: Json = map_strings(document, mask)
    if "options" in document:
        stored["options"] = _masked_options(document["options"], redactor)
    return stored
