"""The host side of stackproof. It never imports torch."""
