"""summary.json: the part of a run that programs may rely on."""

import math
from pathlib import Path

from stackproof.diagnose import nodes
from stackproof.judge import acceptance, launches
from stackproof.judge.compare import Comparison
from stackproof.judge.explanation import NO_EXPLANATION
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.nccl_tests import published
from stackproof.report import decision
from stackproof.report.summary import Summary
from stackproof.store import Json

EXPLAINED = ("cause", "diagnosis", "remedy", "reproduce")
OBSERVED = ("torch", "cuda", "nccl_built", "nccl_loaded")


def _stack(judgement: Judgement, result: StackResult) -> Json:
    facts = judgement.run.facts[result.name]
    failures, trials = decision.starts(judgement, result)
    return {
        "name": result.name,
        "verdict": result.verdict,
        "observed": dict.fromkeys(OBSERVED) | facts.observed,
        "starts": {"trials": trials, "failures": failures},
        "spec": result.entry.spec,
        "baseline": result.baseline,
        "control": result.entry.control,
        "reasons": [reason.in_full for reason in result.reasons],
        "decision": decision.sentence(judgement, result),
        "accepted": result.accepted,
        "findings": [
            {"verdict": r.verdict, "check": r.check, "text": r.text, "gates": judgement.gates(result, r)}
            | {"accepted": acceptance.describe(r.accepted) if r.accepted else None, "settle": r.settle}
            for r in result.reasons
        ],
        "known_hazards": [check.check for check in result.known_hazards],
        **{key: (result.why.as_json() if result.why else NO_EXPLANATION)[key] for key in EXPLAINED},
        "network": facts.network,
        "nccl_choices": facts.nccl_choices,
        "build": facts.prepared.model_dump(exclude={"torch_packages"}) if facts.prepared else None,
    }


def _comparison(each: Comparison, threshold: float) -> Json:
    bounded = math.isfinite(each.shift.high)
    return {
        "stack": each.stack,
        **each.series._asdict(),
        "range": each.range,
        "bytes_from": each.sizes[0],
        "bytes_to": each.sizes[-1],
        "ratio": round(math.exp(each.shift.estimate), 4),
        "interval": [round(math.exp(each.shift.low), 4), round(math.exp(each.shift.high), 4)] if bounded else None,
        "p_slower": each.shift.p_larger,
        "launches": [len(each.before), len(each.after)],
        "primary": each.primary,
        "confirmed": each.suspect and each.change == "worse",
        "change": each.change,
        "flags": each.flags(threshold),
    }


def summarise(judgement: Judgement, report: Path) -> Summary:
    run, manifest = judgement.run, judgement.run.manifest
    measurements = launches.measurements(run)
    return Summary.model_validate(
        {
            "stackproof_version": manifest.stackproof_version,
            "run": manifest.id,
            "path": str(run.folder),
            "report": str(report),
            "device": manifest.device,
            "backend": "nccl" if manifest.device == "cuda" else "gloo",
            "gpu_tested": judgement.gpu_tested,
            "shared_gpu": manifest.shared_gpu,
            "rehearsal": manifest.rehearsal,
            "exit_code": judgement.exit_code,
            "warning": decision.judged_warning(judgement),
            "caveats": [
                *(f"Node {name} {text}: the node is at fault." for name, text in judgement.bad_nodes.items()),
                *manifest.caveats,
                *nodes.caveats(run),
            ],
            "nodes": manifest.host.get("nodes", []),
            "bad_nodes": [{"node": name, "reason": text} for name, text in judgement.bad_nodes.items()],
            "enough_budget_s": decision.enough_budget_s(run),
            "newest_safe": decision.newest_safe(judgement),
            "tested": decision.tested(judgement),
            "not_tested": decision.not_tested(judgement),
            "notes": judgement.notes,
            "doctor": manifest.doctor,
            "left_out": [{"name": name, "reason": reason} for name, reason in manifest.left_out.items()],
            "stacks": [_stack(judgement, stack) for stack in judgement.stacks],
            "checks": [check.as_json() for stack in judgement.stacks for check in stack.checks.values()],
            "measurements": measurements,
            "comparisons": [_comparison(each, manifest.threshold) for each in judgement.comparisons],
            "published": published.beside(run, measurements),
        }
    )
