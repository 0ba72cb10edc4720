"""The report's colours and style sheet. Every rule is scoped, so that a notebook can show a chart too."""

import numpy as np

_DISTINCT = (
    *("#2f6fde", "#e8710a", "#1e9e57", "#d6334a", "#8e55d6", "#0fa3b1", "#a5673f", "#e060b0", "#7b8494", "#a3a312"),
    *("#7fb2ff", "#f5b041", "#6fd08c", "#ff8c82", "#c3a0f0", "#17706e", "#8a2b5f", "#4b4fa8", "#5c7a1e", "#c9ad8a"),
)
_RAMP = np.array([(106, 61, 184), (47, 111, 222), (15, 163, 177), (84, 184, 72), (232, 170, 10)])

CHART_STYLE = """
.bitnet .charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(380px,100%),1fr));gap:14px}
.bitnet .charts.wide{grid-template-columns:repeat(auto-fill,minmax(min(480px,100%),1fr))}
.bitnet figure{margin:0;padding:10px 12px;border:1px solid #8884;border-radius:8px;min-width:0}
.bitnet figcaption{font-weight:600;margin-bottom:6px;overflow-wrap:anywhere}
.bitnet small,.bitnet .note{font-size:12.5px;font-weight:400;opacity:.7}
.bitnet svg{display:block;width:100%;height:auto}
.bitnet text{font-size:15px;fill:currentColor}
.bitnet .wide text{font-size:12px}
.bitnet .tick{opacity:.7}
.bitnet .inside{fill:#fff;pointer-events:none}
.bitnet .grid{stroke:#8883}
.bitnet .axis{stroke:#888}
.bitnet polyline{fill:none;stroke:currentColor;stroke-width:1.7;stroke-linejoin:round}
.bitnet .line:hover polyline{stroke-width:3.2}
.bitnet polygon{fill:currentColor;opacity:.16}
.bitnet .dot{fill:currentColor}
.bitnet .best{fill:Canvas;stroke:currentColor;stroke-width:2.2}
.bitnet .legend{display:flex;flex-wrap:wrap;gap:2px 14px;font-size:13px;margin-top:6px;overflow-wrap:anywhere}
.bitnet .legend i{display:inline-block;width:18px;height:9px;border-radius:2px;margin-right:6px}
"""

PAGE_STYLE = """
:root{color-scheme:light dark}
body{font:14px/1.45 system-ui,sans-serif;max-width:1320px;margin:0 auto;padding:20px 24px 60px}
h1{font-size:24px;margin:0 0 12px;overflow-wrap:anywhere}
h2{font-size:18px;margin:28px 0 10px}
h3{font-size:14px;margin:14px 0 6px;overflow-wrap:anywhere}
p.note{margin:5px 0 0}
.scroll{overflow-x:auto}
.charts+.scroll{margin-top:14px}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:4px 20px 4px 0;text-align:left;border-bottom:1px solid #8884;vertical-align:top}
td{max-width:28em;overflow-wrap:break-word}
pre{margin:0;padding:10px 12px;background:#8881;border-radius:8px;white-space:pre-wrap;overflow-wrap:anywhere}
pre.config{column-width:280px}
details{margin:8px 0}
summary{cursor:pointer;padding:3px 0;overflow-wrap:anywhere}
.bitnet .legend.runs{position:sticky;top:0;z-index:1;margin-top:16px;padding:8px 0;background:Canvas;
border-bottom:1px solid #8884;max-height:22vh;overflow-y:auto;cursor:default}
.bitnet:has(.runs span:is(:hover,:focus)) .g{opacity:.1}
"""


def pointing_style(groups: int) -> str:
    rule = "body.bitnet:has(.runs span.k{0}:is(:hover,:focus)) .g{0}{{opacity:1}}"
    return "".join(map(rule.format, range(groups)))


def distinct_colour(index: int) -> str:
    return _DISTINCT[index % len(_DISTINCT)]


def ramp_colour(fraction: float) -> str:
    """For things in order, such as layers."""
    stops = np.linspace(0, 1, len(_RAMP))
    return "#" + "".join(f"{round(np.interp(fraction, stops, channel)):02x}" for channel in _RAMP.T)
