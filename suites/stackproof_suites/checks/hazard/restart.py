"""The program of init/restart, where torchrun keeps one store for all attempts, as later releases do by default."""

from stackproof_suites.api.registry import check
from stackproof_suites.checks.init import restart

check(
    "hazard/restart-shared-store",
    "A job with --max-restarts, whose new ranks find the addresses of the old ones",
    launcher="torchrun-restarting",
    needs=restart.NEEDS_RESTARTS,
    should_work=True,
    meets_dead_peer=True,
    one_node=True,
    thorough=True,
    starts=2,
    pause_s=restart.LATE_S,
)(restart.restarted)
