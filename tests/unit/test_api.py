"""The names of the Python API, and what they say of a bad call."""

import pytest

import stackproof


@pytest.mark.parametrize("name", ["attach", "bisect", "build", "matrix", "watch"])
def test_no_module_hides_a_function_once_the_api_is_loaded(name):
    assert stackproof.Summary
    assert callable(getattr(stackproof, name))


@pytest.mark.parametrize("command", ["sleep 1", ["sleep", 1], None])
def test_a_command_that_is_no_list_of_strings_is_refused(command):
    with pytest.raises(stackproof.UsageError, match="list of strings"):
        stackproof.watch(command=command)
