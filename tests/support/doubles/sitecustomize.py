"""Plants the doubles that DOUBLE names (joined by +) in a real torch, before stackproof imports it."""

import os

if os.environ.get("DOUBLE"):
    import planted

    for _name in os.environ["DOUBLE"].split("+"):
        getattr(planted, _name)()
