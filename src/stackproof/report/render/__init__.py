"""Lays the summary out as a page, as terminal output, as Markdown, JUnit and CSV. No result is worded here."""
