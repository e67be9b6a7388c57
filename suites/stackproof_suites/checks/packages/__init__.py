"""The packages that are installed beside torch."""

from stackproof_suites.api.registry import check, group
from stackproof_suites.checks.packages import importing

group("packages", "Packages: must load", noun="package check", place=22, in_quick=True)

check(
    "packages/import",
    "A package or an extension that was built for another torch, and no longer loads",
    alone=True,
    imports_packages=True,
    work_s=12,  # assumed: three turns of eight packages, as in an NGC image
)(importing.run)
