"""Whether uv is pointed at pip's index or keeps its own."""

import os

import pytest

from stackproof.builder import indexes
from stackproof.errors import UsageError

MIRROR = "https://mirror.invalid/simple"


@pytest.fixture
def uv_toml(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", MIRROR)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    return tmp_path / "uv.toml"


@pytest.mark.parametrize(
    ("text", "default_index"),
    [
        ("# no index is set here", MIRROR),
        ('index-strategy = "first-index"', MIRROR),
        ('cache-dir = "/data/index"', MIRROR),
        ("no-index = false", MIRROR),
        ("no-index = true", None),
        ('index-url = "https://uv.invalid"', None),
        ('[[index]]\nurl = "https://uv.invalid"', None),
        ('[pip]\nextra-index-url = ["https://uv.invalid"]', None),
    ],
)
def test_pips_mirror_is_used_unless_uv_toml_names_an_index(uv_toml, text, default_index):
    uv_toml.write_text(text)
    assert indexes.environment().get("UV_DEFAULT_INDEX") == default_index


def test_an_unreadable_uv_toml_is_refused_only_if_it_decides_the_index(uv_toml, monkeypatch):
    uv_toml.write_text("index-url = ")
    with pytest.raises(UsageError, match=r"uv\.toml cannot be read"):
        indexes.environment()
    monkeypatch.delenv("PIP_INDEX_URL")
    assert "UV_DEFAULT_INDEX" not in indexes.environment()
