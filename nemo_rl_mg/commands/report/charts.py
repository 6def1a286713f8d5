"""Line charts as SVG. Only numbers are drawn, so no text from a run gets into one."""

import math
from typing import NamedTuple

# In pixels. The left and the bottom margin hold the labels of the ticks.
WIDTH = 460
HEIGHT = 220
LEFT_MARGIN = 58
BOTTOM_MARGIN = 24
MARGIN = 12  # at the top and on the right

COLOURS = ("#2a78d6", "#e06c1f", "#1f9d6b", "#b45bcf", "#d6455d", "#8a7b1e", "#19a0b5", "#7a7f8a")
MOST_POINTS = 400  # a longer line is downsampled
MOST_MARKERS = 30  # a line with more points has none
TICK_INTERVALS = 5  # about so many on an axis


class Point(NamedTuple):
    step: float
    value: float


class Line(NamedTuple):
    label: str
    colour: str
    points: list[Point]
    is_dashed: bool = False


class Axes:
    """From steps and values to pixels. Each axis runs from its first tick to its last."""

    def __init__(self, points: list[Point]) -> None:
        steps = [step for step, _ in points]
        values = [value for _, value in points]
        self.step_ticks = _ticks(0, max(steps), least_spacing=1)
        self.value_ticks = _ticks(min(values), max(values))

    def x(self, step: float) -> float:
        plot_width = WIDTH - LEFT_MARGIN - MARGIN
        return round(LEFT_MARGIN + plot_width * step / self.step_ticks[-1], 1)

    def y(self, value: float) -> float:
        """SVG counts from the top."""
        plot_height = HEIGHT - BOTTOM_MARGIN - MARGIN
        lowest = self.value_ticks[0]
        highest = self.value_ticks[-1]
        return round(MARGIN + plot_height * (highest - value) / (highest - lowest), 1)


def draw(lines: list[Line]) -> str:
    lines = [line._replace(points=_downsample(line.points)) for line in lines]
    all_points = []
    for line in lines:
        all_points.extend(line.points)
    axes = Axes(all_points)

    elements = _draw_axes(axes)
    for line in lines:
        elements.extend(_draw_line(line, axes))
    attributes = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="11" fill="#888"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>{"".join(elements)}</svg>'


def _draw_axes(axes: Axes) -> list[str]:
    elements = []
    for step in axes.step_ticks:
        elements.append(f'<text x="{axes.x(step)}" y="{HEIGHT - 6}" text-anchor="middle">{step:g}</text>')
    for value in axes.value_ticks:
        y = axes.y(value)
        grid_line = f'<path d="M{LEFT_MARGIN} {y}H{WIDTH - MARGIN}" stroke="#888" stroke-opacity=".25"/>'
        label = f'<text x="{LEFT_MARGIN - 6}" y="{y + 4}" text-anchor="end">{value:.7g}</text>'
        elements += [grid_line, label]
    return elements


def _draw_line(line: Line, axes: Axes) -> list[str]:
    pixels = " ".join(f"{axes.x(step)},{axes.y(value)}" for step, value in line.points)
    dashes = "5 4" if line.is_dashed else "none"
    stroke = f'stroke="{line.colour}" stroke-width="2" stroke-dasharray="{dashes}"'
    elements = [f'<polyline points="{pixels}" fill="none" {stroke}/>']
    if len(line.points) <= MOST_MARKERS:
        for step, value in line.points:
            centre = f'cx="{axes.x(step)}" cy="{axes.y(value)}"'
            tooltip = f"<title>{step:g}: {value:.6g}</title>"
            elements.append(f'<circle {centre} r="3" fill="{line.colour}">{tooltip}</circle>')
    return elements


def _downsample(points: list[Point]) -> list[Point]:
    """Each window of points becomes its mean value, at its last step. Of 1,000 points, a window has 3."""
    window_size = math.ceil(len(points) / MOST_POINTS)
    means = []
    for start in range(0, len(points), window_size):
        window = points[start : start + window_size]
        last_step, _ = window[-1]
        mean = sum(value for _, value in window) / len(window)
        means.append(Point(last_step, mean))
    return means


def _ticks(low: float, high: float, least_spacing: float = 0) -> list[float]:
    """At least two round numbers that enclose the range.

    From 0.13 to 0.92, a fifth of the range is 0.158, which is rounded up to a spacing of 0.2. The ticks are its
    multiples from 0 to 5: 0, 0.2, 0.4, 0.6, 0.8 and 1.
    """
    label_precision = abs(high) * 1e-6  # closer ticks would have the same label
    rough_spacing = max((high - low) / TICK_INTERVALS, label_precision, least_spacing)
    if rough_spacing == 0:  # every value is 0
        rough_spacing = 1
    spacing = _round_up(rough_spacing)
    first = math.floor(low / spacing)
    last = max(math.ceil(high / spacing), first + 1)
    return [multiple * spacing for multiple in range(first, last + 1)]


def _round_up(number: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power_of_ten = 10.0 ** math.floor(math.log10(number))
    for factor in (1, 2, 5):
        if power_of_ten * factor >= number:
            return power_of_ten * factor
    return power_of_ten * 10
