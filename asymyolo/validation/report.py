"""What val.py, and the end of training, write about a model: a page, tables and pictures."""

from collections.abc import Sequence

from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import log, tolerate_failure
from asymyolo.utils.io.files import csv_text
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.metrics.precision import Scores
from asymyolo.utils.parallel import cores, ordered_map
from asymyolo.validation.findings import Findings
from asymyolo.validation.page import page
from asymyolo.validation.pictures import PICTURE_NAMES, save_charts, save_sheets
from asymyolo.validation.tables import TABLES

PAGE = "report.html"
REPORT_NAMES = (PAGE, *TABLES, *PICTURE_NAMES)


@tolerate_failure("the report")
def save_report(
    store: ImageStore, detections: Sequence[Detections], scores: Scores, folder: OutputFolder, subject: str
) -> None:
    """`subject` says which weights were scored on what."""
    findings = Findings.of(store.split, detections, scores)

    def in_python() -> None:
        save_charts(findings, folder)
        for name, rows in TABLES.items():
            folder.write(name, csv_text(rows(findings)))

    def in_opencv() -> None:  # which leaves the interpreter to the other
        save_sheets(findings, store, folder)
        folder.write(PAGE, page(findings, subject))

    list(ordered_map(lambda job: job(), (in_python, in_opencv), min(2, cores())))
    log.info(f"Where it fails, and why: {folder.path / PAGE}")
