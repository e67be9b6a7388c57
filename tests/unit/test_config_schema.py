"""The shipped schema of the config. docs/development.md says how to write it again."""

from importlib import resources

from stackproof import config


def test_the_shipped_schema_is_up_to_date():
    assert (resources.files("stackproof") / "schemas/config.schema.json").read_text() == config.json_schema()
