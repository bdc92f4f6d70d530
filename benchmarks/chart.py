"""The headline as an SVG. Its colours are mid-tones, which read on light and dark pages alike."""

import textwrap
from html import escape

from benchmarks.report import number, setting
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS

PANELS = ("backlog", "snapshot")
WIDTH, LEFT, LONGEST, ROW = 760, 160, 520, 26
TEXT, OURS, THEIRS = "#768390", "#2f81f7", "#8c959f"


def text(x: float, y: float, content: str, **attributes: object) -> str:
    rest = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f'<text x="{x:.0f}" y="{y:.0f}"{rest}>{escape(content)}</text>'


def chart(results: Results) -> str:
    panels = {
        workload.title: {
            case.label: rate
            for case in workload.cases
            if (rate := results.median(workload.key(case.label)))
        }
        for workload in (WORKLOADS[name] for name in PANELS)
    }
    fastest = max((rate for rates in panels.values() for rate in rates.values()), default=1)
    shapes, y = [], 0
    for title, rates in panels.items():
        y += ROW
        heading = f"{title}: jobs a second, one worker process"
        shapes.append(text(0, y - 6, heading, font_size=15, font_weight=600))
        for label, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += ROW
            ours, length = label.startswith("pgdrain"), max(LONGEST * rate / fastest, 2)
            style = {"fill": OURS, "font_weight": 600} if ours else {}
            shapes += [
                text(LEFT - 10, y - 5, label, text_anchor="end", **style),
                f'<rect x="{LEFT}" y="{y - 19}" width="{length:.0f}" height="18" rx="2" '
                f'fill="{OURS if ours else THEIRS}"/>',
                text(LEFT + length + 8, y - 5, number(rate), **style),
            ]
        y += ROW // 2
    for line in textwrap.wrap(setting(results), 125):
        y += 15
        shapes.append(text(0, y, line, font_size=11))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 8}" '
            f'width="{WIDTH}" role="img" font-size="14" fill="{TEXT}" '
            'font-family="system-ui, Helvetica, Arial, sans-serif">',
            "<title>Jobs a second of pgdrain and other PostgreSQL queues</title>",
            *shapes,
            "</svg>\n",
        ]
    )
