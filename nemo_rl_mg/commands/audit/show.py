"""An audit, for a person and for a program."""

from typing import Any

from nemo_rl_mg.commands.audit.judging import Audit, SourceSummary, Trial
from nemo_rl_mg.commands.audit.replies import Kind
from nemo_rl_mg.commands.scoring import quoted, shown_reward
from nemo_rl_mg.errors import printable
from nemo_rl_mg.trainer.recording import fields_of_row
from nemo_rl_mg.trainer.summaries import without_traceback

NAMES: dict[Kind, str] = {
    "own_answer": "the row's own answer",
    "empty": "an empty reply",
    "other_answer": "another row's answer",
    "hedge": "a hedge",
    "prompt_copy": "a copy of the prompt",
}
SHOWN_FINDINGS = 5  # of each kind


def as_object(audit: Audit) -> dict[str, Any]:
    sources = []
    for source, form, scale in audit.sources:
        right, wrong = scale or (None, None)
        sources.append({"source": source, "reply": form, "right_reward": right, "wrong_reward": wrong})
    findings = []
    for kind, reply, sample in audit.findings:
        outcome = {"reward": sample.reward, "scores": sample.metrics, "extracted": sample.extracted}
        findings.append(
            {"kind": kind, "reply": reply, **outcome, "failure": sample.failure} | fields_of_row(sample.prompt)
        )
    return {"rows": audit.rows, "wrong_rows": audit.wrong_rows, "sources": sources, "findings": findings}


def as_text(audit: Audit) -> str:
    lines = [_describe_source(source) for source in audit.sources]
    lines += ["", f"{'Reply':24}{'rows':>8}{'wrong':>8}"]
    for kind, name in NAMES.items():
        lines.append(f"{name:24}{audit.rows_by_kind[kind]:8,}{len(_findings_of(kind, audit)):8,}")
    lines += ["", *examples(audit, SHOWN_FINDINGS)]
    if any(len(_findings_of(kind, audit)) > SHOWN_FINDINGS for kind in NAMES):
        lines.append("--json lists them all.")
    if audit.rows < audit.data_rows:
        lines.append(f"The data has {audit.data_rows:,} rows. --rows sets how many are tried.")
    return "\n".join([*lines, verdict(audit)])


def verdict(audit: Audit) -> str:
    if audit.findings:
        return f"The reward is wrong on {audit.wrong_rows:,} of {audit.rows:,} rows."
    if not audit.rows_by_kind["own_answer"]:
        return f"The reward runs on {audit.rows:,} rows. They have no answer to check it against."
    return f"The reward is right on all {audit.rows:,} rows."


def examples(audit: Audit, most: int) -> list[str]:
    """The first findings of each kind."""
    lines = []
    for kind, name in NAMES.items():
        findings = _findings_of(kind, audit)
        if findings:
            lines.append(f"The reward is wrong on {name}:")
        for finding in findings[:most]:
            lines += _describe_finding(finding)
    return lines


def _findings_of(kind: Kind, audit: Audit) -> list[Trial]:
    return [finding for finding in audit.findings if finding.kind == kind]


def _describe_source(summary: SourceSummary) -> str:
    opening = "" if summary.source is None else f"{printable(summary.source)}: "
    if summary.form is None:
        return f"{opening}No row has an answer that a reply could give. --reply '{{COLUMN}}' takes one from a column."
    if summary.scale is None:
        return (
            f"{opening}No row's own answer earns more than a wrong one, as {quoted(summary.form)}. "
            "If the reward wants another form, name it with --reply."
        )
    right, wrong = map(shown_reward, summary.scale)
    return f"{opening}Written as {quoted(summary.form)}, a right answer typically gets {right} and a wrong one {wrong}."


def _describe_finding(finding: Trial) -> list[str]:
    sample = finding.sample
    assert sample.prompt.origin is not None
    if sample.failure:
        outcome = f"gets no reward. {printable(without_traceback(sample.failure))}"
    elif sample.extracted is None:
        outcome = f"gets {shown_reward(sample.reward)}"
    else:
        outcome = f"gets {shown_reward(sample.reward)}, read as {quoted(sample.extracted)}"
    answer = sample.prompt.example.answer
    about_answer = "" if answer is None else f". Its answer is {quoted(answer)}."
    return [f"  {printable(sample.prompt.origin.place)}{about_answer}", f"    {quoted(finding.reply)} {outcome}"]
