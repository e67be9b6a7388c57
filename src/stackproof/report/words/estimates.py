"""The words for how long a run will take."""

from stackproof.system import units

NOT_WORTH_NAMING_S = 1.0


def length(checks_s: float, workload_launches: int) -> str:
    """Give the time of stackproof's own checks. Nothing tells how long the user's job takes until it has run."""
    about = f"about {units.show_seconds(checks_s)}"
    if not workload_launches:
        return about
    launches = "1 launch" if workload_launches == 1 else f"{workload_launches} launches"
    return f"{launches} of your job" + (f" and {about} more" if checks_s >= NOT_WORTH_NAMING_S else "")
