"""Putting together what each node knows of one job."""

from types import SimpleNamespace

import pytest

from stackproof.errors import HarnessFault, UsageError
from stackproof.live import look
from stackproof_suites.attach.reader import Found, FoundRank
from stackproof_suites.protocol import Curve, Losses, NotFinite, Observed, Source, Steps, Training
from stackproof_suites.watch import step_log
from stackproof_suites.watch.peers import WholeLines


def node(name, *numbers, is_global=True):
    found = Found([FoundRank(number, 100 + number, False, is_global) for number in numbers], Observed(), False, [], [])
    return look.Target(SimpleNamespace(find=lambda pid, slurm_job: found), name)


@pytest.mark.parametrize(("is_global", "numbers"), [(False, [0, 1, 2, 3]), (True, [0, 1, 0, 1])])
def test_only_ranks_that_each_node_numbered_itself_are_counted_on(is_global, numbers):
    job = look.find([node("a", 0, 1, is_global=is_global), node("b", 0, 1, is_global=is_global)])
    assert [rank.number for rank in job.ranks] == numbers


def test_a_node_without_ranks_is_named():
    assert look.find([node("a", 0), node("b")]).notes == ["no rank was found on b."]
    with pytest.raises(UsageError, match="No rank was found on a, b"):
        look.find([node("a"), node("b")])


def test_a_node_that_does_not_answer_is_named_and_the_others_are_read():
    def silent(pid, slurm_job):
        raise HarnessFault("b cannot be read")

    dead = look.Target(SimpleNamespace(find=silent), "b")
    job = look.find([node("a", 0), dead], ["c cannot be reached."])
    assert (len(job.ranks), job.notes) == (1, ["c cannot be reached.", "b cannot be read."])
    with pytest.raises(HarnessFault, match="b cannot be read"):
        look.find([node("a"), dead])


def test_a_workload_has_its_slowest_nodes_steps_and_the_mean_of_their_losses():
    def training(step_s, first_s, losses, not_finite=None):
        steps = Steps(Source.OPTIMIZER, 3, first_s, Curve([step_s] * 2))
        return Training(steps, losses and Losses(Source.BACKWARD, 4, losses, not_finite), None, int(first_s))

    nan = NotFinite(4, "NaN", True)
    nodes = [training(1, 9, Curve([1, 3, 5, None]), nan), training(2, 5, Curve([4, 4], 2)), training(1, 5, None)]
    whole = step_log.together(nodes)
    assert (whole.steps.seconds.means, whole.steps.first_s, whole.host_bytes, whole.gpu_bytes) == ([2, 2], 9, 9, None)
    assert (whole.losses.curve, whole.losses.not_finite) == (Curve([3, None], 2), nan)


def test_output_passes_between_nodes_in_whole_lines():
    passed = []
    lines = WholeLines(passed.append)
    for data in (b"lo", b"ss 1\n 5%|", b"#|\rend"):
        lines.write(data)
    lines.close()
    assert passed == [b"loss 1\n", b" 5%|#|\r", b"end\n"]
