"""The config file: images/matrix.toml, or the user's own."""

import fnmatch
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from stackproof import paths, units
from stackproof.diagnose.catalogue import UNKNOWN, catalogue
from stackproof.errors import UsageError, suggest
from stackproof.stacks.spec import check_variable
from stackproof.store import Acceptance
from stackproof.textfile import read_text
from stackproof_suites.registry import all_checks


def _text(value: Any) -> Any:
    return str(int(value)) if isinstance(value, int) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Exclusion(_Section):
    torch: Texts = []
    cuda: Texts = []
    nccl: Texts = []


class Container(_Section):
    mounts: Texts = []
    devices: Texts = []
    shm_size: Text = "8G"
    ipc: Literal["private", "shareable", "host"] = "private"
    network: Literal["auto", "none", "host"] = "auto"
    gpus: Literal["auto", "request", "cdi"] = "auto"
    entrypoint: Texts | None = None


class Slurm(_Section):
    nodes: int | None = Field(default=None, ge=1)
    partition: Text | None = None
    account: Text | None = None
    time: Text | None = None
    gpus_per_node: Text | None = None
    options: Texts = []  # for salloc
    container: Literal["auto", "pyxis", "apptainer", "venv"] = "auto"
    container_options: Texts = []  # for pyxis or for Apptainer


class Config(_Section):
    torch: Texts = []
    cuda: Texts = ["default"]
    nccl: Texts = ["bundled"]
    exclude: Annotated[list[Exclusion], BeforeValidator(_listed)] = []
    stacks: Texts = []
    baseline: str | None = None
    base_image: str | None = None
    torch_index: str | None = None
    env: dict[str, Text] = {}
    container: Container = Container()
    slurm: Slurm = Slurm()
    accept: Annotated[list[Acceptance], BeforeValidator(_listed)] = []


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = [str(part) for part in problem["loc"] if not isinstance(part, int)]
    key = ".".join(place)
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg']}."
    sections: dict[str, type[BaseModel]] = {
        "container": Container,
        "exclude": Exclusion,
        "accept": Acceptance,
        "slurm": Slurm,
    }
    section = sections.get(place[0], Config) if len(place) > 1 else Config
    if section is not Config and place[-1] in Config.model_fields:
        return f"{key} is in the wrong place. Move {place[-1]} above the first [section]."
    return f"unknown key {key!r}. {suggest(place[-1], section.model_fields)}"


def _check_acceptance(rule: Acceptance) -> None:
    checks, causes = [*all_checks(), "watch/command"], [*catalogue().causes, UNKNOWN]
    if not (rule.check or rule.cause or (rule.stack and rule.verdict)):
        raise UsageError("an [[accept]] this wide would hide new findings. Give its check, or its stack and verdict.")
    if rule.check and not fnmatch.filter(checks, rule.check):
        raise UsageError(f"accept.check {rule.check!r} matches no check. {suggest(rule.check, checks)}")
    if rule.cause and rule.cause not in causes:
        raise UsageError(f"accept.cause {rule.cause!r} is no cause. {suggest(rule.cause, causes)}")


def _check(config: Config) -> None:
    for rule in config.accept:
        _check_acceptance(rule)
    for name, value in config.env.items():
        check_variable(name)
        if name in Config.model_fields:
            raise UsageError(f"{name} is under [env], so it would be a variable. Move it above the first [section].")
        if "\0" in value:
            raise UsageError(f"env.{name} holds a NUL character. Remove it.")
    units.parse_bytes(config.container.shm_size)
    for mount in config.container.mounts:
        source, *rest = mount.split(":")
        if len(rest) not in (1, 2) or not rest[0].startswith("/") or not source.startswith("/"):
            raise UsageError(f"the mount {mount!r} is not of the form /host/path:/container/path[:ro].")


def load(path: Path | None) -> Config:
    path = path or paths.IMAGES / "matrix.toml"
    text = read_text(path)
    try:
        # Numbers keep their spelling, or torch 2.10 would become 2.1.
        config = Config.model_validate(tomllib.loads(text, parse_float=str))
        _check(config)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Put versions and text in straight quotes: "2.7.1".'
        ) from None
    except ValidationError as error:
        raise UsageError(f"{path}: {_explain(error)}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return config
