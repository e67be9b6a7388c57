"""pip=, requirements= and dockerfile:, as they are written and read."""

import os
import socket

import pytest

from stackproof.builder import indexes, layers, requirements
from stackproof.builder.layer import Layer
from stackproof.builder.requirements import CONSTRAINTS, WANTED
from stackproof.errors import BrokenStack, UsageError
from stackproof.stacks import spec

CLEAN = "humanize==4.9.0\nrich>=13,<15\n"


@pytest.fixture
def read(tmp_path):
    def from_content(content, **others):
        for name, text in {"team.txt": content, **others}.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return requirements.read(spec.parse(f"torch=2.9.1,requirements={tmp_path}/team.txt"))

    return from_content


@pytest.mark.parametrize(
    "text",
    [
        "torch=2.9.1,pip=humanize,pip=rich>=13,<15,pip=a[b,c]==1,requirements=r.txt,env.A=1",
        "ngc:25.06,nccl=2.27.7,pip=humanize",
        "dockerfile:docker/Dockerfile,context=.,target=train,arg.BASE=a:1,arg.LIST=x,y,secret.pip=pip.conf",
    ],
)
def test_a_stack_is_written_as_it_was_read(text):
    stack = spec.parse(text)
    assert (spec.written(stack), stack.spec) == (text, text)


def test_a_name_is_no_archive_and_a_signed_link_shows_no_key():
    assert requirements.read(spec.parse("torch=2.9.1,pip=backports.zipfile")).public[WANTED] == ["backports.zipfile"]
    assert spec.parse("ngc:25.06,pip=p @ https://h/p.whl?auth=planted").spec == "ngc:25.06,pip=p @ https://h/p.whl?***"


def test_packages_keep_their_commas():
    assert spec.parse("ngc:25.06,pip=rich>=13,<15,pip=a[b,c]==1").pip == ("rich>=13,<15", "a[b,c]==1")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),  # as `pip freeze >` writes it in PowerShell
        "# caf\u00e9\n\n  humanize==4.9.0  # why\nrich>=13,<15".encode("cp1252"),
    ],
)
def test_a_file_as_people_save_it(read, content):
    assert read(content).public[WANTED] == CLEAN.split()


def test_other_files_are_followed_once_and_wheels_come_along(read):
    others = {"b.txt": "-r team.txt\nb\n", "c.txt": "c<2\n", "d-1-py3-none-any.whl": ""}
    found = read("-r b.txt\n--constraint=c.txt\n./d-1-py3-none-any.whl\n", **others)
    assert found.public == {WANTED: ["b", "./archives/d-1-py3-none-any.whl"], CONSTRAINTS: ["c<2"]}


def test_a_line_with_a_login_is_kept_out_of_layers_and_names(read, monkeypatch):
    monkeypatch.setenv("TEAM_TOKEN", "planted-token")
    index = "--extra-index-url https://me:planted-word@example.invalid/s"
    found = read(index + "\na @ https://${TEAM_TOKEN}@example.invalid/a.zip\nb")
    assert (found.public[WANTED], len(found.private[WANTED])) == (["b"], 2)
    assert "planted" not in str(found.identity())
    assert "planted" not in spec.parse("torch=2.9.1,pip=a @ https://me:planted-word@example.invalid/a.zip").name


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("humanize rich", "one package at a time"),
        ("numpy=1.26.4=py311_0", "not a requirement"),
        ("-e .", "names the folder"),
        ("./gone.whl", "no such file"),
        ("-r gone.txt", "gone.txt"),
        ("a @ https://${NOT_SET_ANYWHERE}@example.invalid/a.zip", "NOT_SET_ANYWHERE, which is not set"),
        ("a\n" * requirements.LARGEST_BYTES, "Is it a requirements file"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_installed_is_refused_with_its_cause(read, content, said):
    with pytest.raises(UsageError, match=said):
        read(content)


def test_a_package_that_replaces_torch_or_nccl_is_reported():
    before = ["nvidia-nccl-cu12==2.27.5", "torch==2.9.1"]
    layers.refuse_replaced(before, [*before, "torchvision==0.24.1"], swaps_nccl=False)
    layers.refuse_replaced(before, ["nvidia-nccl-cu12==2.28.9", "torch==2.9.1"], swaps_nccl=True)
    with pytest.raises(BrokenStack, match=r"replaced torch==2\.9\.1 with torch==2\.8\.0"):
        layers.refuse_replaced(before, ["nvidia-nccl-cu12==2.27.3", "torch==2.8.0"], swaps_nccl=True)
    with pytest.raises(BrokenStack, match="replaced its own with torch"):  # one that the installer could not see
        layers.refuse_replaced([], ["torch==2.8.0"], swaps_nccl=False)
    with pytest.raises(BrokenStack, match=r"with nvidia-nccl-cu12==2\.28\.9"):
        layers.refuse_replaced(before, ["nvidia-nccl-cu12==2.28.9", "torch==2.9.1"], swaps_nccl=False)


def test_an_extra_index_that_is_gone_is_left_out_with_a_note(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"http://me:planted@127.0.0.1:{closed.getsockname()[1]}/simple")
        notes = []
        assert "UV_INDEX" not in indexes.for_layer(Layer(""), None, notes.append)
    assert ["does not answer" in note and "planted" not in note for note in notes] == [True]


def test_a_wheel_is_known_by_its_content_alone(tmp_path):
    def identity(content, time):
        wheel = tmp_path / "d-1-py3-none-any.whl"
        wheel.write_text(content)
        os.utime(wheel, (time, time))
        return requirements.read(spec.parse(f"torch=2.9.1,pip={wheel}")).identity()

    assert identity("one", 1) == identity("one", 2) != identity("two", 2)
