"""report.html: one file with no scripts and nothing to fetch, from the templates in templates/."""

import datetime
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from parallelx.reporting import charts, labels, ranking, tables, text
from parallelx.reporting.baseline import Changes, typical_of
from parallelx.reporting.ranking import Ranking
from parallelx.result import VERDICTS, Result


def render_page(groups: Sequence[Ranking], folder: Path, unreadable: Sequence[str], changes: Changes | None) -> str:
    jobs = [(group, entry) for group in groups for entry in group.entries]
    results = [entry.result for _, entry in jobs]
    anchors = {id(entry): f"job-{index}" for index, (_, entry) in enumerate(jobs)}
    counts = Counter(result.verdict for result in results)
    setups = {entry.job.setup: entry.job for _, entry in jobs}.values()
    return _template().render(
        groups=groups,
        jobs=jobs,
        folder=folder,
        unreadable=unreadable,
        changes=changes,
        anchor=lambda entry: anchors[id(entry)],
        counts={verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]},
        machines=sorted({group.hardware for group in groups if group.hardware}),
        provenance=_provenance(results),
        columns=sorted(
            setups, key=lambda job: (job.backend != "torch", job.backend, job.layout != "single", job.setup)
        ),
    )


def _provenance(results: Sequence[Result]) -> list[str]:
    """When the jobs ran, and on which commits and versions."""
    environments = [result.environment for result in results]
    days = sorted({str(each["date"])[:10] for each in environments if each.get("date")})
    facts = [f"run {' to '.join(dict.fromkeys([days[0], days[-1]]))}" if days else f"written {datetime.date.today()}"]
    found: dict[str, dict[str, None]] = {}
    for each in environments:
        versions = each["versions"] if isinstance(each.get("versions"), dict) else {}
        for name, version in {"commit": str(each.get("commit") or "")[:7], **versions}.items():
            if version:
                found.setdefault(name, {})[str(version)] = None
    return facts + [f"{name} {' and '.join(versions)}" for name, versions in found.items()]


@functools.cache
def _template() -> jinja2.Template:
    def finalize(value: Any) -> Any:
        if value is None:
            return ""
        return value if isinstance(value, Markup) else text.printable(value)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("parallelx.reporting"),
        autoescape=True,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "labels": labels, "ranking": ranking, "tables": tables, "text": text}
    environment.globals |= {"typical_of": typical_of, "provenance_of": _provenance}
    return environment.get_template("page.html")
