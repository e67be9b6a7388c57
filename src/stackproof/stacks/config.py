"""What a config may hold."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from stackproof.store import Acceptance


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
