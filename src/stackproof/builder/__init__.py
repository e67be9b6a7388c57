"""How a stack's packages are resolved and installed, whichever runtime holds them."""
