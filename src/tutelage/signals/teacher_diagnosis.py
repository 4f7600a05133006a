"""What `check` says of a signal that has a teacher: does the teacher differ from the student, and is it better?"""

from dataclasses import dataclass

from tutelage.runs.prompt_scores import gain_may_be_chance
from tutelage.runs.result import Comparison
from tutelage.signals.base import Metrics
from tutelage.signals.diagnosis import Diagnosis, Finding

_ROUNDING = 1e-6
"""The divergence, in nats per token, that rounding alone can explain."""


@dataclass(frozen=True)
class TeacherWording:
    """The phrases in which OPD's and SDPO's findings differ."""

    teacher: str
    needs: str
    """What it takes to compare the teacher with the student."""
    fix: str
    """The advice for a teacher that is no better."""


def diagnose_teacher(metrics: Metrics, comparison: Comparison | None, wording: TeacherWording) -> Diagnosis:
    divergence = metrics.get("divergence") or 0
    text = f"the divergence from the teacher is {divergence:.3g} nats per token"
    if "hinted" in metrics:
        text += f", on the {metrics['hinted']:.0%} of the samples that have a hint"
    if abs(divergence) > _ROUNDING:
        findings = [Finding("ok", f"{text}."), _of_comparison(comparison, wording)]
        return Diagnosis(_may_be_better(comparison, needs_proof="hinted" in metrics), findings)
    complaint = f"{text}. It predicts what the student does, and has nothing to teach. Change it."
    return Diagnosis(teaches=False, findings=[Finding("problem", complaint)])


def _may_be_better(comparison: Comparison | None, *, needs_proof: bool) -> bool:
    """A hint always changes what a model predicts, and small ones seldom gain by it. So its gain must be clear."""
    if comparison is None or comparison.interval is None or comparison.change is None:
        return True
    low, _ = comparison.interval
    return low > 0 if needs_proof else comparison.change > 0


def _of_comparison(comparison: Comparison | None, wording: TeacherWording) -> Finding:
    if comparison is None or comparison.interval is None or comparison.change is None:
        return Finding("note", f"whether {wording.teacher} does better is unknown. That needs {wording.needs}.")
    low, high = comparison.interval
    text = (
        f"{wording.teacher} scores {comparison.after:.3f} against the student's {comparison.before:.3f} "
        f"(95% interval of the difference {low:+.3f} to {high:+.3f}, {comparison.prompts} prompts), so it does"
    )
    if low > 0:
        return Finding("ok", f"{text} better.")
    if gain_may_be_chance(comparison):
        return Finding("note", f"{text} better here, but that may be chance. Raise batches (--batches) to find out.")
    if high < 0:
        return Finding("problem", f"{text} worse, and would pull the student down. {wording.fix}.")
    return Finding("warning", f"{text} no better here, and the student can hardly pass its teacher. {wording.fix}.")
