"""Text from terminals and files."""

import re

# The escape character itself, and as JSON, syslog and `cat -v` write it.
_ANSI = re.compile(r"(?:\x1b|\\u001b|#033|\^\[)\[[0-9;?]*[A-Za-z]")


def strip_ansi(text: str) -> str:
    """Remove the codes that colour text or move the cursor."""
    return _ANSI.sub("", text)
