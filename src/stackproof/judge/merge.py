"""The former place of report/merge.py."""

from stackproof.report.merge import merged as merged
