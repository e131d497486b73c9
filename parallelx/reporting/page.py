"""report.html: one file with no scripts and nothing to fetch."""

from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from parallelx.reporting import charts, text
from parallelx.reporting.baseline import Changes
from parallelx.reporting.labels import listed_output, location, peak_memory, speedup
from parallelx.reporting.markup import Markup, join, table, tag
from parallelx.reporting.ranking import Entry, Ranking, speed, step_seconds
from parallelx.result import VERDICTS, Result

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    "<title>parallelx report</title>"
)
MAX_TEXT_ROWS = 8


def render_page(groups: Sequence[Ranking], folder: Path, unreadable: Sequence[str], changes: Changes | None) -> str:
    return _Page(groups, folder).render(unreadable, changes)


class _Page:
    def __init__(self, groups: Sequence[Ranking], folder: Path) -> None:
        self.groups, self.folder = groups, folder
        self.jobs = [(group, entry) for group in groups for entry in group.entries]
        self.anchors = {id(entry): f"job-{index}" for index, (_, entry) in enumerate(self.jobs)}

    def render(self, unreadable: Sequence[str], changes: Changes | None) -> str:
        body = join(
            self.header(),
            _section("answer", "Fastest correct configuration", "", tag("div.answers", map(_answer, self.groups))),
            _section("baseline", "Against the baseline", "", _changes(changes) if changes else None),
            _section("unreadable", "Left out", "", _bullets("ul.card.alarm", unreadable)),
            _section("verdicts", "Verdicts", "Whether each configuration equals one device.", self.matrix()),
            _section(
                "throughput",
                "Throughput against memory",
                "Only jobs that passed with a valid timing are ranked. Best is top left.",
                join(map(self.ranking, self.groups)),
            ),
            _section("losses", "Loss", "Each job's loss, drawn over the reference's.", self.losses()),
            _section("failures", "Failures", "", self.failures()),
            _section("jobs", "Every job", "", tag("div.card", (self.details(*job) for job in self.jobs))),
        )
        style = Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
        page = tag("html", tag("head", HEAD, tag("style", style)), tag("body", tag("main", body)), lang="en")
        return f"<!doctype html>\n{page}\n"

    def header(self) -> Markup:
        counts = Counter(entry.result.verdict for _, entry in self.jobs)
        machines = sorted({group.hardware for group in self.groups if group.hardware})
        about = text.count(len(self.jobs), "job") + (f" on {'; '.join(machines)}" if machines else "")
        chips = (tag(f"span.chip.{verdict}", f"{counts[verdict]} {verdict}") for verdict in VERDICTS if counts[verdict])
        return tag("header", tag("div", tag("h1", "parallelx report"), tag("p.quiet", about)), tag("div", chips))

    def link(self, entry: Entry, selector: str, *children: object) -> Markup:
        tip = f"{entry.label}: {entry.remark or speed(entry.result)}"
        return tag(selector, children, href=f"#{self.anchors[id(entry)]}", title=text.one_line(tip, 300))

    def matrix(self) -> Markup:
        by_setup = {entry.job.setup: entry.job for _, entry in self.jobs}.values()
        columns = sorted(
            by_setup, key=lambda job: (job.backend != "torch", job.backend, job.layout != "single", job.setup)
        )

        def cell(group: Ranking, setup: str) -> list[Markup]:
            return [
                self.link(
                    entry,
                    f"a.chip.{entry.result.verdict}" + ".best" * (entry.place == 1),
                    "n/a" if entry.result.verdict == "unsupported" else entry.result.verdict,
                )
                for entry in group.entries
                if entry.job.setup == setup
            ]

        headers = ([job.layout, tag("small", job.setup.removeprefix(job.layout))] for job in columns)
        rows = ([group.title, *(cell(group, job.setup) for job in columns)] for group in self.groups)
        key = tag(
            "p.quiet", "Solid green is the fastest of its row; n/a is unsupported. Each verdict links to its job."
        )
        return tag("div.card.matrix", table(["", *headers], rows), key)

    def ranking(self, group: Ranking) -> Markup | None:
        if not group.ranked:
            return None
        rows = (
            [
                entry.place,
                self.link(entry, "a", entry.label),
                speed(entry.result),
                text.seconds(step_seconds(entry.result)),
                text.ratio(speedup(entry.result)),
                text.size(peak_memory(entry.result)),
            ]
            for entry in group.ranked
        )
        ranks = table(["", "setup", "throughput", "step", "speed-up", "peak"], rows, numeric=(0, 2, 3, 4, 5))
        return tag(
            "div.card", tag("h3", group.title), tag("div.pair", tag("div", charts.throughput_chart(group)), ranks)
        )

    def losses(self) -> Markup | None:
        drawn = [(group, chart) for group in self.groups if (chart := charts.loss_chart(group))]
        return (
            tag("div.pair", (tag("div.card", tag("h3", group.title), chart) for group, chart in drawn))
            if drawn
            else None
        )

    def failures(self) -> Markup:
        cards = []
        for group, entry in self.jobs:
            result = entry.result
            if result.verdict not in ("fail", "error"):
                continue
            first = next(filter(charts.exceeds, result.layers), None)
            story = tag(
                "div",
                tag("p", result.reason),
                first and tag("p", "First over its limit: ", tag("code", first.name)),
                _checks(result),
                result.traceback and tag("details", tag("summary", "Traceback"), tag("pre", result.traceback)),
            )
            chart = charts.layer_chart(result.layers)
            title = tag("h3", _chip(result), self.link(entry, "a", f"{group.title} {entry.label}"))
            cards.append(tag("div.card", title, tag("div.pair", tag("div", chart), story) if chart else story))
        return join(cards)

    def details(self, group: Ranking, entry: Entry) -> Markup:
        result = entry.result
        prompts, texts = listed_output(result, "prompts"), listed_output(result, "text")
        samples = [
            [tag("pre", str(rows[index])) if index < len(rows) else None for rows in (prompts, texts)]
            for index in range(min(max(len(prompts), len(texts)), MAX_TEXT_ROWS))
        ]
        memory = [
            [usage.rank, usage.device, text.size(usage.parameter_bytes), text.size(usage.peak_memory_bytes)]
            for usage in result.ranks
        ]
        versions = result.environment.get("versions")
        software = {**(versions if isinstance(versions, dict) else {}), "commit": result.environment.get("commit")}
        body = tag(
            "div.job",
            tag("p", entry.remark) if entry.remark else None,
            _bullets("ul", result.notes),
            _checks(result),
            table(["prompt", "generated"], samples) if samples else None,
            table(["rank", "device", "parameters", "peak"], memory, numeric=(2, 3)) if memory else None,
            tag("p.quiet", ", ".join(f"{name} {version}" for name, version in software.items() if version)),
            tag("p.quiet", "Folder: ", tag("code", location(result, self.folder))),
            # The anchor is inside, because a browser opens the <details> around the target of a link.
            id=self.anchors[id(entry)],
        )
        return tag("details", tag("summary", _chip(result), f"{group.title} ", tag("b", entry.label)), body)


def _section(anchor: str, title: str, hint: str, content: Markup | None) -> Markup | None:
    if not content:
        return None
    return tag("section", tag("h2", title), tag("p.quiet", hint) if hint else None, content, id=anchor)


def _answer(group: Ranking) -> Markup:
    if not group.ranked:
        return tag("div.card.answer.none", tag("h3", group.title), tag("p.quiet", group.answer))
    best = group.ranked[0]
    gain, peak = speedup(best.result), peak_memory(best.result)
    field = f"Peak {text.size(peak)} a rank. " if peak else ""
    field += f"{len(group.ranked)} of {text.count(len(group.entries), 'job')} ranked."
    if group.ties:
        field += f" Within noise: {', '.join(entry.label for entry in group.ties)}."
    return tag(
        "div.card.answer",
        tag("h3", group.title),
        tag("p.winner", best.label),
        tag("p", tag("b", speed(best.result)), f", {text.ratio(gain)} the plain model" if gain else None),
        tag("p.quiet", field),
    )


def _changes(changes: Changes) -> Markup:
    lists = [_bullets("ul", changes.regressions), _bullets("ul.quiet", changes.notes)]
    return tag("div.card.alarm" if changes.regressions else "div.card", tag("h3", changes.summary), lists)


def _bullets(selector: str, lines: Sequence[str]) -> Markup | None:
    return tag(selector, (tag("li", line) for line in lines)) if lines else None


def _chip(result: Result) -> Markup:
    return tag(f"span.chip.{result.verdict}", result.verdict)


def _checks(result: Result) -> Markup | None:
    rows = [
        [
            tag("span.chip.pass", "ok") if check.passed else tag("span.chip.fail", "fail"),
            check.name,
            text.scientific(check.error),
            text.scientific(check.limit),
            [check.where and tag("code", check.where), check.detail and tag("small", check.detail)],
        ]
        for check in result.checks
    ]
    return table(["", "check", "error", "limit", "where"], rows, numeric=(2, 3)) if rows else None
