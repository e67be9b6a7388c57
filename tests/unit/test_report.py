"""What is masked for looking like a secret."""

import pytest

from stackproof.system.redact import Redactor


@pytest.mark.parametrize(
    "line",
    [
        "login hf_" + "a1" * 17,
        "export WANDB_API_KEY=" + "a1" * 20,
        '{"password": "a1a1a1a1"}',
        "Authorization: Bearer a1a1.a1a1",
        "GET /x?sig=a1a1a1a1&y=2",
        "-----BEGIN RSA PRIVATE KEY-----\na1a1\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_what_looks_like_a_secret_is_masked(line):
    assert "a1a1" not in Redactor().text(line)


@pytest.mark.parametrize(
    "line", ["tokens=1234567 loss=2.5", "ms/token: 12.34567", "sha256:" + "ab" * 32, "ab" * 32, "task-" + "x" * 30]
)
def test_what_does_not_is_left(line):
    assert Redactor().text(line) == line
