"""Line charts as SVG. Only numbers are drawn, so no text from a run gets into one."""

import math
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 460, 220, 58, 24, 12
COLOURS = ("#2a78d6", "#e06c1f", "#1f9d6b", "#b45bcf", "#d6455d", "#8a7b1e", "#19a0b5", "#7a7f8a")
MOST_POINTS = 400  # a longer line is drawn as the means of runs of steps

Points = list[tuple[float, float]]


class Line(NamedTuple):
    label: str
    colour: str
    points: Points
    is_dashed: bool = False


def draw(lines: list[Line]) -> str:
    thinned = [_thinned(line.points) for line in lines]
    steps, values = zip(*(point for points in thinned for point in points), strict=True)
    across, up = _ticks(0, max(steps), least=1), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - MARGIN) * step / across[-1], 1)

    def y(value: float) -> float:
        return round(MARGIN + (HEIGHT - BOTTOM - MARGIN) * (up[-1] - value) / (up[-1] - up[0]), 1)

    parts = [f'<text x="{x(step)}" y="{HEIGHT - 6}" text-anchor="middle">{step:g}</text>' for step in across]
    for value in up:
        parts.append(f'<path d="M{LEFT} {y(value)}H{WIDTH - MARGIN}" stroke="#888" stroke-opacity=".25"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.7g}</text>')
    for line, points in zip(lines, thinned, strict=True):
        path, dashes = " ".join(f"{x(step)},{y(value)}" for step, value in points), "5 4" if line.is_dashed else "none"
        stroke = f'stroke="{line.colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{path}" fill="none" {stroke}/>')
        for step, value in points if len(points) <= 30 else []:
            tip = f"<title>{step:g}: {value:.6g}</title>"
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="3" fill="{line.colour}">{tip}</circle>')
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="11" fill="#888"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>{"".join(parts)}</svg>'


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max((high - low) / 5, abs(high) * 1e-6, least) or 1
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]
