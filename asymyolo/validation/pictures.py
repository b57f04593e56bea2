"""A validation's picture files: YOLOv5's charts and sheets."""

from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.io.images import save_image
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.pictures.drawing import contact_sheet
from asymyolo.validation.findings import Findings

SHEETS, ON_A_SHEET = 3, 16
PICTURE_NAMES = (
    *(f"{kind}_curve.png" for kind in ("PR", "F1", "P", "R")),
    "confusion_matrix.png",
    *(f"val_batch{number}_{kind}.jpg" for number in range(SHEETS) for kind in ("labels", "pred")),
)


def save_sheets(findings: Findings, store: ImageStore, folder: OutputFolder) -> None:
    split, threshold = findings.split, findings.scores.threshold
    for number, start in enumerate(range(0, len(split), ON_A_SHEET)[:SHEETS]):
        truth, found, captions = [], [], findings.image_names[start : start + ON_A_SHEET]
        for index in range(start, start + len(captions)):
            image, gain = store.or_blank(index), store.gain(index)
            truth.append((image, split.objects(index).as_detections().scaled(gain)))
            found.append((image, findings.detections[index].above(threshold).scaled(gain)))
        save_image(folder, f"val_batch{number}_labels.jpg", contact_sheet(truth, split.names, captions, "Labels"))
        title = f"Detections above confidence {threshold:.3f}"
        save_image(
            folder, f"val_batch{number}_pred.jpg", contact_sheet(found, split.names, captions, title, scores=True)
        )


def save_charts(findings: Findings, folder: OutputFolder) -> None:
    from asymyolo.utils.pictures import plots

    plots.plot_curves(findings.scores, findings.split.names, folder)
    plots.plot_confusion(findings.confusion, findings.split.names, findings.scores.threshold, folder)
