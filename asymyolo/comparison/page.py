"""A comparison as one HTML page that needs no other file."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

import numpy as np

from asymyolo.comparison import tables
from asymyolo.comparison.charts import Chart
from asymyolo.comparison.measuring import Measured
from asymyolo.comparison.tables import Contrast
from asymyolo.inference.predictor import DETECTION_NMS
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.io.images import encode_image
from asymyolo.utils.pictures.drawing import thumbnail

EXAMPLES, EXAMPLE_SIDE = 3, 420


def _image(kind: str, content: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def _table(table: Sequence[Sequence[object]]) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(tables.cell_text(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in table[1:])
    return f"<div class=scroll><table>{row(table[0], 'th')}{body}</table></div>"


def _examples(baseline: Measured, other: Measured, store: ImageStore) -> Iterator[str]:
    split, gaps = store.split, abs(other.mistakes - baseline.mistakes)
    yield f"<h3>{escape(other.name)} and {escape(baseline.name)}</h3>"
    if not gaps.any():
        yield "<p>They make as many mistakes on every image.</p>"
    for index in np.argsort(-gaps, kind="stable")[: min(EXAMPLES, np.count_nonzero(gaps))]:
        views = [(f"labels of {Path(split.paths[index]).name}", split.objects(index).as_detections())]
        views += [(f"{m.name}: {m.mistakes[index]:.1f} mistakes", m.detections[index]) for m in (baseline, other)]
        yield "<div class=example>"
        for caption, found in views:
            drawn = thumbnail(
                store.or_blank(index),
                found.above(DETECTION_NMS.conf).scaled(store.gain(index)),
                split.names,
                EXAMPLE_SIDE,
            )
            picture = _image("jpeg", bytes(encode_image(".jpg", drawn)), caption)
            yield f"<figure>{picture}<figcaption>{escape(caption)}</figcaption></figure>"
        yield "</div>"


def page(
    models: Sequence[Measured], found: Sequence[Contrast], charts: Mapping[str, Chart], split: Split, setting: str
) -> str:
    store = ImageStore(split, EXAMPLE_SIDE)
    pictures = {stem: _image("svg+xml", chart.svg, chart.description) for stem, chart in charts.items()}
    return Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        setting=escape(setting),
        conclusions="".join(f"<li>{escape(line)}</li>" for line in tables.conclusions(models, found)),
        models=_table(tables.model_table(models)),
        spreads=_table(tables.paper_table(models, found)),
        intervals=pictures.pop("differences", ""),
        contrasts=_table(tables.contrast_table(found)),
        curves="".join(pictures.values()),
        classes=_table(tables.class_table(models, split.names)),
        examples="".join(part for other in models[1:] for part in _examples(models[0], other, store)),
    )
