"""Renders self-contained HTML pages from Jinja templates, and lays out the line charts that they draw as SVG."""

import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

TEMPLATE_DIRECTORY = pathlib.Path(__file__).with_name("templates")

_CHART_WIDTH, _CHART_HEIGHT = 420, 185
_MAX_POINTS_PER_LINE = 150
_MAX_TICK_INTERVALS = 5  # approximate: rounding the ends of an axis can add intervals

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(percent="{:.1%}".format, count="{:,}".format)


class Point(NamedTuple):
    """A chart point. `sample_count` sets the radius of its marker, which is drawn only if it has a `tooltip`."""

    x: float
    y: float
    tooltip: str = ""
    sample_count: int = 1


class Tick(NamedTuple):
    position: float
    label: str


class Line(NamedTuple):
    name: str
    points: list[Point]


class Chart(NamedTuple):
    """A line chart in SVG coordinates."""

    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line]


def render_page(template_path: pathlib.Path, **context: Any) -> str:
    """Renders the template at `template_path`, which may extend `base.html`. All text in `context` is escaped."""
    return _ENVIRONMENT.from_string(template_path.read_text(encoding="utf-8")).render(context)


def build_chart(
    x_label: str, lines: Mapping[str, Sequence[Point]], x_format: str = ",.0f", y_format: str = ".0%"
) -> Chart:
    """Scales `lines` to SVG coordinates. Ticks are round numbers that `x_format` and `y_format` print distinctly."""
    points = [point for line in lines.values() for point in line]
    x_ticks = _compute_tick_values([point.x for point in points], x_format)
    y_ticks = _compute_tick_values([point.y for point in points], y_format)

    def scale_point(point: Point) -> Point:
        x_fraction = (point.x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])
        y_fraction = (point.y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return point._replace(x=round(_CHART_WIDTH * x_fraction, 1), y=round(_CHART_HEIGHT * (1 - y_fraction), 1))

    return Chart(
        x_label,
        [Tick(scale_point(Point(x, 0)).x, format(x, x_format)) for x in x_ticks],
        [Tick(scale_point(Point(0, y)).y, format(y, y_format)) for y in y_ticks],
        [Line(name, [scale_point(point) for point in _downsample_points(line)]) for name, line in lines.items()],
    )


def _compute_tick_values(values: Sequence[float], format_spec: str) -> list[float]:
    """Returns at least two ticks that span `values`. A round maximum is the last tick, so none exceeds 100%."""
    low, high = min(values), max(values)
    resolution = 10.0 ** -(int(format_spec[-2]) + 2 * format_spec.endswith("%"))
    min_step = max((high - low) / _MAX_TICK_INTERVALS, resolution)
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
    last = max(math.ceil(round(high / step, 6)), 1)
    first = min(math.floor(round(low / step, 6)), last - 1)
    return [index * step for index in range(first, last + 1)]


def _downsample_points(points: Sequence[Point]) -> Sequence[Point]:
    """Returns at most `_MAX_POINTS_PER_LINE` evenly spaced points, including the last."""
    return points[:: -(len(points) // _MAX_POINTS_PER_LINE + 1)][::-1]
