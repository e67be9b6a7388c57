"""The former place of report/merge.py."""
