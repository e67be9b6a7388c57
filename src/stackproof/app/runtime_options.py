"""Lays the options that are for some runtimes alone over the config. An option wins over the key of the same name."""

from typing import Any

from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.options.declare import Options, declared
from stackproof.runtimes.ssh import hostfile


def _values_for(runtime: str, options: Options) -> dict[str, Any]:
    """Return the values that were given for this runtime, and refuse any that is for another one."""
    values = {}
    for name, declaration in declared(options).items():
        value = getattr(options, name)
        if not (declaration.runtimes and value):
            continue
        if runtime not in declaration.runtimes:
            owners = " or ".join(declaration.runtimes)
            raise UsageError(f"{declaration.flag} is for other machines. Add --runtime {owners}.")
        values[name] = value
    return values


def _check_gpu_count(runtime: str, count: str | None) -> None:
    """Only Slurm takes a type of GPU before the number."""
    if count and runtime != "slurm" and not (count.isdecimal() and int(count) > 0):
        raise UsageError(f"--gpus-per-node is {count!r}. With --runtime {runtime}, give a number, like 8.")


def _read_hosts(values: dict[str, Any]) -> dict[str, Any]:
    if "hosts" in values and "hostfile" in values:
        raise UsageError("--hosts and --hostfile both name the hosts. Leave out one of them.")
    path = values.pop("hostfile", None)
    listed = hostfile.read(path) if path else hostfile.parse_list(values["hosts"])
    return values | {"hosts": listed.hosts, "slots": listed.slots}


def apply(options: Options, runtime: str, config: Config) -> None:
    values = _values_for(runtime, options)
    if not values:
        return
    _check_gpu_count(runtime, values.get("gpus_per_node"))
    if "hosts" in values or "hostfile" in values:
        values = _read_hosts(values)
    if "slurm_option" in values:
        values["options"] = list(dict.fromkeys([*config.slurm.options, *values.pop("slurm_option")]))
    section = getattr(config, runtime)
    setattr(config, runtime, type(section).model_validate(section.model_dump() | values))
