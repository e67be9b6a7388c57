"""What a config may hold."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from stackproof.store import Acceptance


def _text(value: Any) -> Any:
    return str(int(value)) if isinstance(value, int) else value


def _label(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


# The schema allows what is read: a number for a text, and one item for a list.
_Scalar = str | float | bool
Text = Annotated[str, BeforeValidator(_text, json_schema_input_type=_Scalar)]
Texts = Annotated[list[Text], BeforeValidator(_listed, json_schema_input_type=list[_Scalar] | _Scalar)]
Label = Annotated[str, BeforeValidator(_label, json_schema_input_type=_Scalar)]
Tables = Annotated[
    list[dict[str, Any]], BeforeValidator(_listed, json_schema_input_type=list[dict[str, Any]] | dict[str, Any])
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Exclusion(_Section):
    """Combinations to leave out of the crossed matrix."""

    torch: Texts = []
    cuda: Texts = []
    nccl: Texts = []


class Container(_Section):
    """How a stack's container is started."""

    mounts: Texts = []
    devices: Texts = []
    shm_size: Text = "8G"
    ipc: Literal["private", "shareable", "host"] = "private"
    network: Literal["auto", "none", "host"] = "auto"
    gpus: Literal["auto", "request", "cdi"] = "auto"
    entrypoint: Texts | None = None


class Slurm(_Section):
    """The allocation for --runtime slurm."""

    nodes: int | None = Field(default=None, ge=1)
    partition: Text | None = None
    account: Text | None = None
    time: Text | None = None
    gpus_per_node: Text | None = None
    options: Texts = []  # for salloc
    container: Literal["auto", "pyxis", "apptainer", "venv"] = "auto"
    container_options: Texts = []  # for pyxis or for Apptainer


class Ssh(_Section):
    """The hosts for --runtime ssh."""

    hosts: Texts = []
    nodes: int | None = Field(default=None, ge=1)  # the first so many of them
    gpus_per_node: int | None = Field(default=None, ge=1)
    slots: int | None = Field(default=None, ge=1)  # no more GPUs than this, as a hostfile says
    addresses: dict[str, Text] = {}  # at which the other hosts reach each
    engine: Literal["auto", "docker", "podman"] = "auto"
    options: Texts = []  # for ssh


class Kubernetes(_Section):
    """The pods for --runtime kubernetes."""

    context: Text | None = None
    namespace: Text | None = None
    nodes: int = Field(default=2, ge=1)
    gpus_per_node: int | None = Field(default=None, ge=1)
    registry: Text | None = None
    node_selector: dict[str, Label] = {}
    tolerations: Tables = []
    service_account: Text | None = None
    pull_secrets: Texts = []
    resources: dict[str, Text] = {}
    rdma: dict[str, Text] = {}
    host_network: bool = False
    labels: dict[str, Label] = {}
    wait: Text = "30m"  # for pods to be scheduled and to pull their image
    lease: Text = "60s"  # for which pods and stackproof do without each other
    deadline: Text = "24h"  # after which the cluster ends a Job, whatever has become of stackproof
    patch: dict[str, Any] = {}


class WorkloadSection(_Section):
    """One of your own jobs, which becomes the check workload/NAME."""

    name: Text
    command: str
    directory: str | None = None
    duration: Text | None = None
    stall: Text = "600"
    warmup_steps: int | None = Field(default=None, ge=0)
    loss_tolerance: Text | None = None
    loss_pattern: str | None = None
    step_time_pattern: str | None = None
    step_time_unit: Literal["s", "ms", "us"] = "s"
    throughput_pattern: str | None = None
    outputs: Texts = []
    output_tolerance: Text | None = None


Workloads = Annotated[
    list[WorkloadSection], BeforeValidator(_listed, json_schema_input_type=list[WorkloadSection] | WorkloadSection)
]
Exclusions = Annotated[list[Exclusion], BeforeValidator(_listed, json_schema_input_type=list[Exclusion] | Exclusion)]
Acceptances = Annotated[
    list[Acceptance], BeforeValidator(_listed, json_schema_input_type=list[Acceptance] | Acceptance)
]


class Config(_Section):
    """A stackproof config file. The lists torch, cuda and nccl are crossed."""

    torch: Texts = []
    cuda: Texts = ["default"]
    nccl: Texts = ["bundled"]
    exclude: Exclusions = []
    stacks: Texts = []
    baseline: str | None = None
    base_image: str | None = None
    torch_index: str | None = None
    checks_file: str | None = None
    env: dict[str, Text] = {}
    container: Container = Container()
    slurm: Slurm = Slurm()
    kubernetes: Kubernetes = Kubernetes()
    ssh: Ssh = Ssh()
    accept: Acceptances = []
    workload: Workloads = []


def json_schema() -> str:
    """The text of schemas/config.schema.json."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Config.model_json_schema()
    return json.dumps(schema, indent=1) + "\n"
