"""The team's own checks, beginning with the example of docs/own-checks.md."""

import re

from support.harness import ROOT

MORE = """
import os
if os.environ.get("LACKS"):
    import a_module_that_this_stack_lacks

@check("team/alone", "A check that starts by itself")
def alone(rank):
    rank.start()
    if os.environ.get("SPOIL") and rank.rank == 1:
        rank.wrong("the planted value")
    rank.leave()
"""


def test_they_run_in_every_stack_and_a_failed_import_spoils_no_other_check(cli, quickest):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-checks.md").read_text(), re.DOTALL)[1]
    (cli.folder / "ours.py").write_text(example + MORE)
    (cli.folder / "my.toml").write_text('checks_file = "ours.py"\n')
    stacks = [quickest + rest for rest in (",name=old", ",name=spoilt,env.SPOIL=1", ",name=lacks,env.LACKS=1")]
    result = cli.matrix(*stacks, "--config", "my.toml", "--trials", 1, only=["team/*", "conform/broadcast"])
    assert result.verdicts == {"old": "pass", "spoilt": "wrong", "lacks": "regresses"}
    assert result.check("team/alone", "spoilt")["suspect_ranks"] == [1]
    assert "a_module_that_this_stack_lacks" in result.check("team/expert-counts", "lacks")["message"]
    assert result.check("conform/broadcast", "lacks")["outcomes"]["ok"] == 1
    assert "--config my.toml" in result.stack("spoilt")["reproduce"]
    assert "Tokens that are counted for the wrong expert" in result.page

    records = next(cli.folder.glob("results/*/records.jsonl"))
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:-1]))  # as if it had been killed
    (cli.folder / "ours.py").write_text(example + MORE + "# edited\n")
    refused = cli("matrix", "--resume", result.json["run"])
    assert (refused.code, "has changed since the run began" in refused.err) == (2, True)


OUTCOMES = {
    "return torch.equal(torch.ones(2), torch.zeros(2))": "error",
    "rank.expect(torch.empty(0), [1, 2, 3], 'nothing')": "wrong",
    "rank.expect(torch.tensor([1.0]), [1, 2, 3], 'a lost end')": "wrong",
    "rank.expect(torch.tensor([0]), [0.5], 'a lost fraction')": "wrong",
    "rank.expect(torch.tensor([0.1, 0.2]), [0.1, 0.2], 'tenths')": "ok",
    "rank.expect(torch.tensor([[1.0, 2.0]] * 1000), [1, 2], 'a matrix')": "ok",
    "rank.expect_same(torch.tensor([1.0, float('nan')]), 'masked values')": "ok",
    "rank.expect_same(torch.tensor([float('nan') if rank.rank else 1.0]), 'one NaN')": "wrong",
    "rank.expect_same(torch.full((2, 2), float(rank.rank)), 'two matrices')": "wrong",
    "rank.expect_same(torch.tensor([2**60 + rank.rank]), 'large integers')": "wrong",
    "rank.expect_same_numbers(torch.tensor([float('nan')]), 'weights')": "wrong",
}


def test_a_check_that_tests_nothing_is_not_ok_and_right_values_are_not_wrong(cli, quickest):
    checks = [f"@check('own{n}/it', 'x', joined=True)\ndef it(rank):\n    {line}\n" for n, line in enumerate(OUTCOMES)]
    (cli.folder / "ours.py").write_text(
        "import torch\nfrom stackproof_suites.api.registry import check\n" + "".join(checks)
    )
    (cli.folder / "my.toml").write_text('checks_file = "ours.py"\n')
    result = cli.matrix(quickest, "--config", "my.toml", "--trials", 1, only=["own*"])
    found = [result.check(f"own{number}/it")["outcomes"] for number in range(len(OUTCOMES))]
    assert {line: max(counts, key=counts.get) for line, counts in zip(OUTCOMES, found, strict=True)} == OUTCOMES
