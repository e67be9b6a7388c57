"""The commands in the docs fit the real command line, and the links in the docs lead somewhere."""

import ast
import functools
import inspect
import itertools
import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from stackproof import cli
from stackproof.cli import options
from support.harness import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "tests/pretend_gpus/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
# A command may follow a pipe, `sudo`, or a label such as "run:" in a workflow or "Reproduce:" in quoted output.
COMMAND = re.compile(r"(?:^|[|&;:] +)(?:sudo +)?(?:\S*/bin/)?((?:stackproof|nox) +\S.*)")
SHELL_OPERATORS = set("();<>|&")
# These blocks hold no commands, though their comments may begin with the program's name.
OTHER_LANGUAGES = ("python", "toml")


@functools.cache
def tokens_of(text):
    """Return the blocks of a Markdown text, each followed by its inline parts."""
    tokens = []
    for block in MarkdownIt("commonmark").enable("table").parse(text):
        tokens += [block, *(block.children or [])]
    return tokens


def read(page):
    return page.read_text(encoding="utf-8")


def words_of(line):
    """Split a command as a shell does, up to the first comment, pipe or redirection."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(itertools.takewhile(lambda word: not set(word) <= SHELL_OPERATORS, lexer))


def commands_in(text):
    """Return the words of each command in a text's code blocks and inline code."""
    commands = []
    for token in tokens_of(text):
        if token.type not in ("fence", "code_block", "code_inline") or token.info in OTHER_LANGUAGES:
            continue
        for line in token.content.replace("\\\n", " ").splitlines():
            is_a_diagram = "\u2500" in line
            match = COMMAND.search(line.strip())
            if match and not is_a_diagram:
                commands.append(words_of(match[1]))
    return commands


def does_nothing(command):
    """Return a function that has the parameters of a command, and does none of its work."""

    @functools.wraps(command)
    def idle(**_arguments):
        pass

    idle.__signature__ = inspect.signature(command)
    return idle


@functools.cache
def idle_commands():
    """Return each real command by name. It parses and validates its options as usual, and then stops."""
    app = typer.Typer(add_completion=False)
    for name, (command, *_examples) in cli.COMMANDS.items():
        app.command(name)(options.expanded(does_nothing(command)))
    return typer.main.get_command(app).commands


@functools.cache
def nox_sessions():
    """Return each session of noxfile.py with the stackproof command that gets its arguments, or else with None."""
    sessions = {}
    for statement in ast.parse(read(ROOT / "noxfile.py")).body:
        match statement:
            case ast.Expr(ast.Call(ast.Name("_add_command"), [command, _doc, *other_name])):
                name = other_name[0] if other_name else command
                sessions[name.value] = command.value
            case ast.FunctionDef(name=name, decorator_list=[ast.Call(keywords=keywords)]):
                settings = {keyword.arg: keyword.value.value for keyword in keywords}
                sessions[settings.get("name", name)] = name if name in cli.COMMANDS else None
    return sessions


def check_stackproof(arguments):
    name, *rest = arguments
    if name in ("--version", "--help"):
        return
    if name not in idle_commands():
        raise ValueError(f"There is no command {name}.")
    if not rest:  # a sentence may name a command without the arguments that it needs
        return
    # --help would print and exit, and --verbose would turn on logging for the tests that follow.
    rest = [word for word in rest if word not in ("--help", "--verbose")]
    command = idle_commands()[name]
    with command.make_context(name, list(rest)) as context:
        command.invoke(context)
    if name == "watch" and "--" not in rest[:-1]:
        raise ValueError("watch has no command after --.")


def check_nox(arguments):
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flag, *names = arguments[:end]
    if flag != "-s" or not names:
        raise ValueError("nox is not given -s and a session.")
    for name in names:
        if name not in nox_sessions():
            raise ValueError(f"There is no session {name}.")
        if command := nox_sessions()[name]:
            check_stackproof([command, *arguments[end + 1 :]])


def bad_commands(text):
    """Return each command of a text that the command line would refuse, with the reason."""
    problems = []
    for words in commands_in(text):
        program, *arguments = words
        check = check_nox if program == "nox" else check_stackproof
        try:
            check(arguments)
        except Exception as error:  # typer's errors have no public base class
            problems.append(f"{shlex.join(words)}: {error}")
    return problems


def anchors_of(page):
    """Return the anchors that GitHub gives to the headings of a page."""
    anchors = set()
    for opening, inline in itertools.pairwise(tokens_of(read(page))):
        if opening.type == "heading_open":
            title = "".join(part.content for part in inline.children)
            anchors.add(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return anchors


def relative_links(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens_of(read(page))]
    return [target for target in targets if target and not urlsplit(target).scheme]


def broken_links(page):
    broken = []
    for link in relative_links(page):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_parses(page):
    assert bad_commands(read(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_the_commands_and_links_are_found():
    commands = [words for page in PAGES for words in commands_in(read(page))]
    assert len(commands) >= 120
    assert {words[1] for words in commands if words[0] == "stackproof"} >= set(cli.COMMANDS)
    assert sum(len(relative_links(page)) for page in PAGES) >= 200


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("`stackproof matrx`", "no command matrx"),
        ("`stackproof matrix --trails 3`", "--trails"),
        ("`stackproof matrix --profile thorough`", "--profile has no 'thorough'"),
        ("`stackproof matrix --trials 0`", "at least 1"),
        ("`stackproof bisect ngc:25.01 --only init/startup`", "bad"),
        ("`stackproof watch ngc:25.06 train.py`", "no command after --"),
        ("`nox -s matrx`", "no session matrx"),
        ("`nox -s matrix --dry-run`", "no session --dry-run"),
        ("`nox -s gpu -- --runtime slurm`", "--runtime has no 'slurm'"),
        ("| a |\n|---|\n| `cat job.log \\| stackproof explain --strict` |", "--strict"),
        ("```\nsudo stackproof attach \\\n  --pod x  # a comment\n```", "--pod"),
        ("```yaml\n- run: .venv/bin/stackproof publish origin --redacted\n```", "--redacted"),
    ],
)
def test_a_planted_wrong_command_is_caught(text, reason):
    [problem] = bad_commands(text)
    _command, _, message = problem.partition(": ")
    assert reason in message.lower()


def test_a_planted_broken_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `run.json` file\n[a](#the-runjson-file) [b](page.md#gone) ![c](gone.png) [d](https://x.example)"
    )
    assert broken_links(page) == ["page.md#gone", "gone.png"]


@pytest.mark.parametrize("release", ["release-0.1.0", "commit-b5c12d2"])
def test_the_commands_that_an_earlier_release_documented_are_still_accepted(release):
    block = f"```\n{read(ROOT / 'tests/data' / release / 'documented-commands.txt')}```"
    assert len(commands_in(block)) > 15
    assert bad_commands(block) == []
