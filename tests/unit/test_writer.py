"""What a run stores: free text is masked, names are not, and a run has one writer."""

import pytest

from stackproof import store
from stackproof.errors import UsageError
from stackproof.store import Manifest, Note, Prepared, StackEntry, StackFacts, Trial, masking
from stackproof.store.writer import RunWriter
from stackproof.system import redact
from stackproof.system.redact import Redactor

IMAGE = "nvcr.io/nvidia/pytorch:25.06-py3"
NAME = f"image:{IMAGE}"


def begin(folder, password):
    entry = StackEntry(name=NAME, spec=f"{NAME},env.LOGIN={password}", ref=IMAGE, env={"LOGIN": password})
    manifest = Manifest(device="cpu", ranks=2, stacks=[entry], checks={"init/startup": ""})
    return RunWriter.new(folder, manifest, Redactor([{"SUDO_PASSWORD": password}]))


@pytest.mark.parametrize("password", ["nvidia", "pytorch", "startup", "rendezvous", "docker", "matrix"])
def test_a_password_that_is_a_common_word_damages_no_name(tmp_path, password):
    writer = begin(tmp_path, password)
    prepared = Prepared(runtime="docker", target=IMAGE, packages=["nvidia-nccl-cu12==2.27.7"])
    writer.add(StackFacts(stack=NAME, prepared=prepared))
    message = f"cannot log in with {password}"
    writer.add(Trial(stack=NAME, check="init/startup", outcome="error", ranks=2, phase="rendezvous", message=message))
    run = store.load(writer.run.folder)
    (entry,) = run.manifest.stacks
    assert (entry.name, entry.ref, entry.spec, entry.env) == (NAME, IMAGE, f"{NAME},env.LOGIN=***", {"LOGIN": "***"})
    assert run.facts[NAME].prepared == prepared
    (trial,) = run.of(NAME, "init/startup")
    assert (trial.phase, trial.message) == ("rendezvous", "cannot log in with ***")


def test_a_login_is_masked_even_in_a_name():
    document = {"prepared": {"packages": ["x @ https://me:hunter22@host/x.whl?token=abcdefgh"]}}
    stored = masking.masked(StackFacts, document, Redactor())
    assert stored["prepared"]["packages"] == ["x @ https://***@host/x.whl?token=***"]


def test_a_stack_keeps_the_settings_that_follow_a_secret():
    stored = masking.masked(Manifest, {"config": {"stacks": ["torch=2.7,env.HF_TOKEN=a,b,cuda=12.6"]}}, Redactor())
    assert stored["config"]["stacks"] == ["torch=2.7,env.HF_TOKEN=***,cuda=12.6"]


def test_a_field_that_is_not_known_is_masked():
    document = {"new": "hunter22", "prepared": {"new": ("hunter22",)}, "observed": {"env": {"check": "hunter22"}}}
    stored = masking.masked(StackFacts, document, Redactor([{"PASSWORD": "hunter22"}]))
    assert stored == {"new": "***", "prepared": {"new": ["***"]}, "observed": {"env": {"check": "***"}}}


def test_tokens_of_a_language_model_are_no_secrets():
    plain = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "1000000"}
    assert redact.masked(plain) == plain
    secret = dict.fromkeys(["HF_TOKEN", "TOKEN", "GITHUBTOKEN", "VAULT_TOKEN_2", "API_TOKENS"], "x")
    assert set(redact.masked(secret).values()) == {"***"}


def test_a_run_has_one_writer_at_a_time(tmp_path):
    writer = begin(tmp_path, "hunter22")
    writer.add(Note(text="kept"))
    with pytest.raises(UsageError, match="still going"):
        RunWriter.resuming(writer.run.folder, Redactor())
    writer.close()
    assert RunWriter.resuming(writer.run.folder, Redactor()).run.notes == ["kept"]


def test_the_options_that_reproduce_a_finding_keep_their_names():
    document = {"options": {"base_image": "nvidia/cuda:12.6", "tries": ["LOGIN=nvidia"]}}
    stored = masking.masked(Manifest, document, Redactor([{"PASSWORD": "nvidia"}]))
    assert stored["options"] == {"base_image": "nvidia/cuda:12.6", "tries": ["LOGIN=***"]}


def test_a_damaged_record_is_refused_by_its_field(tmp_path):
    folder = begin(tmp_path, "hunter22").run.folder
    (folder / "records.jsonl").write_text('{"kind": "note", "text": "", "colour": 1}\n')
    with pytest.raises(UsageError, match=r"records\.jsonl is damaged \(note\.colour: "):
        store.load(folder)
