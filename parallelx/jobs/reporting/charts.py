"""The report's charts, as inline SVG. Every string is escaped unless `tag` or `join` built it."""

import html
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import finite, listed_output, peak_memory, throughput
from parallelx.jobs.reporting.leaderboard import Leaderboard
from parallelx.jobs.reporting.overrides import described
from parallelx.jobs.reporting.ranking import Ranking, speed, step_seconds
from parallelx.result import LayerError, Profile, Result

WIDTH, HEIGHT = 480, 280
LEFT, RIGHT, TOP, BOTTOM = 62, 462, 14, 236
# The column of names beside a plot. Slower jobs than these have only a tooltip.
LABELS_WIDTH, LINE, MAX_LABELS = 125, 15, 15
SUSPECT_COLOURS, SERIES_COLOURS = 4, 8
MAX_CURVE_POINTS = 400
# Values are clamped to this, so that a diverged run cannot overflow an axis.
LARGEST = 1e100


@dataclass
class ChartAxis:
    title: str
    ticks: list[float]
    label: Callable[[float], str] = lambda value: f"{value:,.6g}"

    @classmethod
    def covering(cls, title: str, values: Sequence[float], *, whole: bool = False) -> "ChartAxis":
        """An axis with about five round ticks."""
        low, high = max(min(*values, LARGEST), -LARGEST), min(max(*values, -LARGEST), LARGEST)
        rough = max((high - low) / 5, abs(high) * 1e-4, 1 if whole else 1e-12)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        return cls(title, [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def fraction(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        return (min(max(value, low), high) - low) / (high - low)


@dataclass
class Plot:
    across: ChartAxis
    up: ChartAxis

    def x(self, value: float) -> float:
        return LEFT + self.across.fraction(value) * (RIGHT - LEFT)

    def y(self, value: float) -> float:
        return BOTTOM - self.up.fraction(value) * (BOTTOM - TOP)

    def line(self, style: str, points: Sequence[tuple[float, float]], title: str) -> Markup:
        stride = math.ceil(len(points) / MAX_CURVE_POINTS) or 1
        kept = [*points[::stride], *points[-1:]]
        path = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in kept)
        return tag(f"polyline.{style}", tag("title", title), points=path)

    def draw(self, *marks: object, width: int = WIDTH) -> Markup:
        frame = [
            tag("text.title", self.across.title, x=(LEFT + RIGHT) / 2, y=HEIGHT - 6),
            tag("text.title", self.up.title, transform=f"translate(12 {(TOP + BOTTOM) / 2}) rotate(-90)"),
        ]
        for tick in self.up.ticks:
            frame.append(tag("line.grid", x1=LEFT, x2=RIGHT, y1=self.y(tick), y2=self.y(tick)))
            frame.append(tag("text.up", self.up.label(tick), x=LEFT - 8, y=self.y(tick) + 4))
        frame += [tag("text", self.across.label(tick), x=self.x(tick), y=BOTTOM + 18) for tick in self.across.ticks]
        label = f"{self.up.title} against {self.across.title}"
        return tag("svg", frame, marks, viewBox=f"0 0 {width} {HEIGHT}", role="img", aria_label=label)


def throughput_chart(group: Ranking) -> Markup | None:
    """Each ranked job as a dot, with its name in a column beside the plot. Best is top left."""
    entries = [entry for entry in group.ranked if peak_memory(entry.result)]
    if not entries:
        return None
    rates = [rate for entry in entries if (rate := throughput(entry.result))]
    if len(rates) == len(entries) and len({unit for _, unit in rates}) == 1:
        unit, heights = rates[0][1], [rate for rate, _ in rates]
    else:
        unit, heights = "steps/s", [1 / step_seconds(entry.result) for entry in entries]
    peaks = [peak_memory(entry.result) or 0 for entry in entries]
    scale, memory_unit = (2**30, "GiB") if max(peaks) >= 2**31 else (2**20, "MiB")
    plot = Plot(
        ChartAxis.covering(f"peak memory of the largest rank, {memory_unit}", [0, max(peaks) / scale * 1.05]),
        ChartAxis.covering(unit, [0, max(heights) * 1.05]),
    )
    points = [(plot.x(peak / scale), plot.y(height)) for peak, height in zip(peaks, heights, strict=True)]
    dots = [
        tag(
            "g.dot.best" if entry.place == 1 and not group.loses_to_plain_model else "g.dot",
            tag("title", f"{entry.label}: {speed(entry.result)}, {text.size(peak)}"),
            tag("circle", cx=x, cy=y, r=4),
        )
        for entry, peak, (x, y) in zip(entries, peaks, points, strict=True)
    ]
    named = sorted(zip(points, entries[:MAX_LABELS], strict=False), key=lambda pair: pair[0][1])
    labels = [
        [
            tag("line.leader", x1=x, y1=y, x2=RIGHT + 8, y2=height),
            tag("text.label", text.one_line(f"{entry.place} {entry.label}", 20), x=RIGHT + 11, y=height + 4),
        ]
        for ((x, y), entry), height in zip(named, _spread([y for (_, y), _ in named]), strict=True)
    ]
    return plot.draw(labels, reversed(dots), width=WIDTH + LABELS_WIDTH)


def _spread(heights: list[float]) -> list[float]:
    """The nearest heights, in the same order, that are a line apart and inside the plot."""
    pushed = list(itertools.accumulate(heights, lambda above, height: max(height, above + LINE)))
    return [min(height, BOTTOM - LINE * (len(pushed) - 1 - index)) for index, height in enumerate(pushed)]


def timeline_chart(profile: Profile) -> Markup | None:
    """A row for each pipeline rank, with a bar for each micro-batch's forward and backward."""
    ranks = sorted({span.rank for span in profile.spans})[:MAX_LABELS]
    if not ranks:
        return None
    axis = ChartAxis.covering("ms", [0, profile.seconds * 1000])
    plot = Plot(axis, axis)
    row = 26
    bottom = TOP + row * len(ranks)
    marks = [tag("text.up", f"rank {rank}", x=LEFT - 8, y=TOP + row * at + 15) for at, rank in enumerate(ranks)]
    marks += [tag("text", axis.label(tick), x=plot.x(tick), y=bottom + 14) for tick in axis.ticks]
    marks.append(tag("text.title", "ms", x=(LEFT + RIGHT) / 2, y=bottom + 30))
    kinds = {"forward": "forward", "backward": "backward", "weights": "weight gradients"}
    spans = [span for span in profile.spans if span.rank in ranks and span.kind in kinds]
    for span in spans:
        left, right = plot.x(span.start * 1000), plot.x((span.start + span.seconds) * 1000)
        tip = tag("title", f"{kinds[span.kind]}, stage {span.stage}, micro-batch {span.microbatch}")
        y = TOP + row * ranks.index(span.rank)
        marks.append(tag(f"rect.{span.kind}", tip, x=left, y=y, width=right - left, height=row - 4))
    chart = tag("svg", marks, viewBox=f"0 0 {WIDTH} {bottom + 36}", role="img", aria_label="the pipeline's timeline")
    return join(chart, _legend([(kind, name) for kind, name in kinds.items() if any(s.kind == kind for s in spans)]))


def loss_chart(group: Ranking) -> Markup | None:
    """Each job's loss over a broad band that is the reference's, so that a curve which leaves it stands out."""
    curves = [(entry, points) for entry in group.entries if (points := _losses(entry.result, "loss"))]
    if not curves:
        return None
    reference = max((_losses(entry.result, "reference_loss") for entry in group.entries), key=len)
    evaluations = [(entry, points) for entry in group.entries if (points := _evaluations(entry.result))]
    steps, losses = zip(*reference, *(point for _, points in curves + evaluations for point in points), strict=True)
    plot = Plot(ChartAxis.covering("step", steps, whole=True), ChartAxis.covering("loss", losses))
    lines = [plot.line("reference", reference, "reference")]
    keys = [("reference", "reference")] if reference else []
    # Correct curves lie on one another, so they share a colour and leave the others to the suspects.
    passed = [plot.line("correct", points, entry.label) for entry, points in curves if entry.result.verdict == "pass"]
    if passed:
        lines += passed
        keys.append(("correct", f"{text.count(len(passed), 'job')} that passed"))
    suspects = [(entry, points) for entry, points in curves if entry.result.verdict != "pass"]
    for (entry, points), colour in zip(suspects, itertools.cycle(range(SUSPECT_COLOURS))):
        keys.append((f"suspect{colour}", f"{entry.label} ({entry.result.verdict})"))
        lines.append(plot.line(keys[-1][0], points, keys[-1][1]))
    lines += [plot.line("evaluation", points, f"{entry.label}, evaluation") for entry, points in evaluations]
    if evaluations:
        keys.append(("evaluation", "evaluation"))
    return join(plot.draw(lines), _legend(keys))


def sweep_charts(board: Leaderboard) -> Markup | None:
    """The evaluation losses of all jobs on one chart, and their training losses on another. Seeds share a colour."""
    if not board.objective.is_loss:
        return None
    styles = [f"series{index}" if index < SERIES_COLOURS else "others" for index in range(len(board.settings))]
    kinds: dict[str, Callable[[Result], list[tuple[float, float]]]] = {
        "evaluation loss": _evaluations,
        "training loss": lambda result: _losses(result, "loss"),
    }
    drawn = []
    for title, points_of in kinds.items():
        curves = [
            (style, f"{entry.label} {described(result, ['seed'])}", points)
            for entry, style in zip(board.settings, styles, strict=True)
            for result in entry.results
            if (points := points_of(result))
        ]
        if not curves:
            continue
        steps, losses = zip(*(point for _, _, points in curves for point in points), strict=True)
        # A run that diverges leaves by the top, so that it cannot flatten the others.
        ceiling = 1.5 * max(abs(points[0][1]) for _, _, points in curves)
        up = ChartAxis.covering(title, [min(loss, ceiling) for loss in losses])
        plot = Plot(ChartAxis.covering("step", steps, whole=True), up)
        drawn.append(
            tag("div", plot.draw([plot.line(style, points, name) for style, name, points in reversed(curves)]))
        )
    keys = [(style, entry.label) for entry, style in zip(board.settings[:SERIES_COLOURS], styles, strict=False)]
    if len(board.settings) > SERIES_COLOURS:
        keys.append(("others", f"{len(board.settings) - SERIES_COLOURS} more"))
    return join(tag("div.pair", drawn), _legend(keys)) if drawn else None


def layer_chart(layers: Sequence[LayerError]) -> Markup | None:
    """Error against depth on a log scale. An exact layer lies on the floor, and one that overflowed on the ceiling."""
    if not layers:
        return None
    sizes = [value for layer in layers for value in (layer.error, layer.limit) if finite(value) and value and value > 0]
    exponents = [math.log10(value) for value in sizes] or [0]
    up = ChartAxis.covering("error", [min(exponents) - 0.3, max(exponents) + 0.3], whole=True)
    up.label = lambda exponent: f"1e{exponent:.0f}"
    plot = Plot(ChartAxis.covering("layer, in the order compared", [0, len(layers)], whole=True), up)

    def height(value: float | None) -> float:
        if value is None or finite(value) is None:
            return math.inf
        return math.log10(value) if value > 0 else -math.inf

    limits = [(index, height(layer.limit)) for index, layer in enumerate(layers, 1) if layer.limit is not None]
    marks = [plot.line("limit", limits, "limit")]
    for index, layer in enumerate(layers, 1):
        error = "not finite" if layer.error is None else text.scientific(layer.error)
        tip = tag("title", f"{layer.name}: {error} (tolerance {text.scientific(layer.limit)})")
        style = "circle.over" if exceeds(layer) else "circle.within"
        marks.append(tag(style, tip, cx=plot.x(index), cy=plot.y(height(layer.error)), r=4 if len(layers) < 80 else 2))
    keys = [("within", "within tolerance"), ("over", "over tolerance"), ("limit", "tolerance")]
    return join(plot.draw(marks), _legend(keys))


def exceeds(layer: LayerError) -> bool:
    return layer.error is None or (layer.limit is not None and not layer.error <= layer.limit)


def _losses(result: Result, name: str) -> list[tuple[float, float]]:
    return [(step.step, loss) for step in result.steps if (loss := finite(getattr(step, name))) is not None]


def _evaluations(result: Result) -> list[tuple[float, float]]:
    pairs = zip(listed_output(result, "eval_steps"), listed_output(result, "eval_losses"), strict=False)
    return [(step, loss) for step, loss in pairs if finite(step) is not None and finite(loss) is not None]


def _legend(keys: list[tuple[str, str]]) -> Markup:
    return tag("ul.legend", (tag("li", tag(f"i.{style}"), name) for style, name in keys))


def join(*children: object) -> Markup:
    """Concatenate markup, text and iterables of either. None is skipped."""
    parts: list[str] = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(child)
        elif isinstance(child, Iterable) and not isinstance(child, str):
            parts.append(join(*child))
        elif child is not None:
            parts.append(html.escape(text.printable(child)))
    return Markup("".join(parts))


def tag(selector: str, *children: object, **attributes: object) -> Markup:
    """`tag("td.number", 3, data_row=2)` is `<td class="number" data-row="2">3</td>`."""
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}
    rendered = ""
    for key, value in pairs.items():
        if value is not None:
            shown = text.one_line(round(value, 1) if isinstance(value, float) else value)
            rendered += f' {key.replace("_", "-")}="{html.escape(shown)}"'
    return Markup(f"<{name}{rendered}>{join(*children)}</{name}>")
