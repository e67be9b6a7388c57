"""`stackproof matrix`."""

from stackproof.cli.options import AsJson, DryRun, Stacks
from stackproof.options.commands import MatrixOptions

OWN_STACKS = "To compare your own stacks, with the one you use now first:\n  nox -s matrix -- image:CURRENT ngc:25.06"


def matrix(*, stacks: Stacks = None, options: MatrixOptions, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Build the stacks, run the checks, judge them and write the report."""
    from stackproof.app import matrix as app
    from stackproof.cli.dry_run import show
    from stackproof.cli.ending import finish
    from stackproof.system import own_image

    if dry_run:
        show(app.dry_run(stacks or [], options), as_json)
        return
    advice = "" if stacks or options.config or options.resume or options.repeat or own_image.find() else OWN_STACKS
    finish(app.run(stacks or [], options), as_json, advice)
