"""Lays the options about workloads over the config, which then holds all that a run or its resumption needs."""

import os

from stackproof.app import parse
from stackproof.config import Config, WorkloadSection
from stackproof.errors import UsageError
from stackproof.options.commands import CheckOptions
from stackproof.stacks import config_file, workload_config
from stackproof.system import redact, units


def _added(commands: list[str], sections: list[WorkloadSection]) -> list[WorkloadSection]:
    sections = list(sections)
    for command in commands:
        names_in_use = [workload_config.meaning(section).check.short_name for section in sections]
        if command.strip().lower() in names_in_use:
            raise UsageError(f"--workload takes a command. To run the config's, pass --only workload/{command}.")
        try:
            name = workload_config.name_for(command, names_in_use)
        except UsageError as error:
            raise UsageError(f"--workload: {error}") from None
        sections.append(WorkloadSection(name=name, command=command))
    return sections


def apply(options: CheckOptions, config: Config) -> None:
    mounts = [*config.container.mounts, *(parse.mount(text, options.runtime) for text in options.mount or [])]
    config.container = config.container.model_copy(update={"mounts": mounts})
    config.workload = _added(options.workload or [], config.workload)
    given = {
        "--for": options.duration,
        "--stall": options.stall,
        "--loss-tolerance": options.loss_tolerance,
        "--output": options.output,
        "--checkpoint": options.checkpoint,
        "--resume-workload": options.resume_workload,
    }
    for flag, value in given.items():
        if value and not config.workload:
            raise UsageError(f"{flag} is for workloads, and there is none. Add --workload COMMAND, or leave it out.")
    if (options.checkpoint or options.resume_workload) and len(config.workload) > 1:
        raise UsageError("--checkpoint is for one workload. For several, give each a `checkpoint` in the config.")
    for text in filter(None, (options.duration, options.stall)):
        units.parse_seconds(text)
    workload_config.tolerance("--loss-tolerance", options.loss_tolerance)
    for section in config.workload:
        section.duration = options.duration or section.duration
        section.stall = options.stall or section.stall
        section.loss_tolerance = options.loss_tolerance or section.loss_tolerance
        section.outputs = [*section.outputs, *(options.output or [])]
        section.checkpoint = options.checkpoint or section.checkpoint
        section.resume_command = options.resume_workload or section.resume_command
        section.directory = section.directory or os.getcwd()


def _commands_at_hand(options: CheckOptions) -> list[str]:
    in_file = config_file.load(options.config).workload if options.config and options.config.exists() else []
    commands = [*(options.workload or []), *(section.command for section in in_file)]
    resuming = [options.resume_workload, *(section.resume_command for section in in_file)]
    return [*commands, *filter(None, resuming)]


def restore_secrets(options: CheckOptions, config: Config) -> None:
    """A stored command lacks its secrets, so a resumed run takes it from the options or the config's file again."""
    stored = [(section, key) for section in config.workload for key in ("command", "resume_command")]
    masked = [(section, key) for section, key in stored if redact.MASK in (getattr(section, key) or "")]
    whole = [command for command in _commands_at_hand(options) if redact.MASK not in command] if masked else []
    for section, key in masked:
        command = next((candidate for candidate in whole if redact.could_be(getattr(section, key), candidate)), None)
        if command is None:
            raise UsageError(
                f"The run did not store a secret in the command of the workload {section.name}. "
                "Give that --workload again, or run this where its config file is."
            )
        whole.remove(command)
        setattr(section, key, command)
