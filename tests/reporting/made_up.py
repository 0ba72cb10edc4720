"""Run folders with made-up metrics, and a reader of the reports drawn from them."""

import json
import math
import random
import re
from html.parser import HTMLParser

from bitnet_jax.config import dump_config, load_config
from bitnet_jax.reporting.history import store_sample
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.storage import Location


def rows_of(steps, layers=2, every=1, evaluations=12, floor=1.5, seed=0):
    """The validation loss is lowest at three quarters of the run."""
    rng = random.Random(seed)
    for step in range(every, steps + 1, every):
        done = step / steps
        loss = floor + 2.5 / (1 + 30 * done)
        row = {"step": step, "loss": loss + rng.gauss(0, 0.02), "learning_rate": 3e-3 * min(20 * done, 1.05 - done)}
        row |= {"grad_norm": rng.lognormvariate(0, 0.2), "tokens_per_second": rng.gauss(3e4 * floor, 500)}
        row["model_flops_per_second"] = 5e6 * row["tokens_per_second"]
        row |= {"step_time_ms": rng.gauss(40 / floor, 0.4), "data_wait_time_ms": 5.0 * (rng.random() < 0.03)}
        evaluated = step % (steps // evaluations) == 0
        for layer in range(layers if evaluated else 0):
            zero = 0.31 + 0.1 * done * (layer + 1) / layers
            values = {"negative": 0.49 - zero / 2, "zero": zero, "positive": 0.51 - zero / 2}
            values |= {"scale": 0.02 + done * zero / floor, "flip_rate": 0.05 * zero * (1.01 - done)}
            row |= {f"ternary/{name}/{layer}": value for name, value in values.items()}
        yield row
        if evaluated:
            score = loss + 0.05 + max(done - 0.75, 0)
            yield {"step": step, "val_loss": score, "val_bits_per_byte": score / math.log(2)}


def write_run(path, rows, status="completed", sample=None, overrides=()):
    folder = RunFolder(Location.of(path))
    record = {"data": {}, "tokenizer": "", "total_steps": 1, "hardware": "", "compute": {}}
    (folder.root / "run.json").write_json(record, 1)
    (path / "config.yaml").write_text(dump_config(load_config("quickstart", overrides)))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if status:
        folder.write_summary({"status": status, "parameters": 800_000, "devices": ["cpu:0 A CPU"], "matmul": "int8"})
    if sample is not None:
        store_sample(folder, 12, sample)
    return path


class Page(HTMLParser):
    """`charts` holds each chart's elements by its title, as (tag, attributes) pairs."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self.charts, self._chart = [], [], {}, []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        if tag == "svg":
            self._chart = self.charts.setdefault(attributes["aria-label"], [])
        self.elements.append((tag, attributes))
        self._chart.append(self.elements[-1])

    def handle_endtag(self, tag):
        if tag == "svg":
            self._chart = []

    def handle_data(self, data):
        self.texts.append(data)

    def drawn(self, title, kind):
        """The elements of each artist whose id ends in `kind` and a number."""
        artists, elements = [], []
        for tag, attributes in self.charts[title]:
            if tag == "g" and "id" in attributes:
                elements = []
                artists += [elements] * bool(re.fullmatch(rf"(group\d+-)?{kind}\d+", attributes["id"]))
            elements.append((tag, attributes))
        return artists

    def lines(self, title):
        """The points of each unbroken stretch of each line."""
        paths = [at["d"] for own in self.drawn(title, "line") for tag, at in own if tag == "path" and "id" not in at]
        stretches = [stretch for path in paths for stretch in path.split("M")[1:]]
        return [[tuple(map(float, point.split())) for point in stretch.split("L")] for stretch in stretches]

    def marks(self, title, kind="line"):
        return [(float(at["x"]), float(at["y"])) for own in self.drawn(title, kind) for tag, at in own if tag == "use"]

    def colours(self, title):
        styles = [next(at["style"] for _, at in own if "style" in at) for own in self.drawn(title, "line")]
        return [re.search("stroke: (#\\w+)", style)[1] for style in styles]
