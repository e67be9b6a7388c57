"""The operating system and the terminal: processes, signals, locks, folders, text and units."""
