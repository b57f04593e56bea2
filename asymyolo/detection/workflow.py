"""The detect.py workflow."""

import contextlib
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from asymyolo.detection.outputs import DetectOutputs, Seen
from asymyolo.detection.sightings import Sighting, one_at_a_time, sightings
from asymyolo.detection.sources import Source, find_sources
from asymyolo.detection.tracking import Tracker
from asymyolo.detection.viewer import Viewer
from asymyolo.flags import DetectOptions
from asymyolo.inference.predictor import Predictor, count_line, speed_line
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.formats import format_of
from asymyolo.models.weights.file_lookup import locate
from asymyolo.utils.devices import device_names
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.pictures.drawing import draw_detections


def _open_predictor(options: DetectOptions, sources: list[Source]) -> Predictor:
    def open_on(device: str) -> Predictor:
        on_device = replace(options, device=device)
        settings = Settings.from_options(options)
        return Predictor.from_options(on_device, settings, alone=one_at_a_time(sources), named_by=options.data)

    # Importing torch and initializing CUDA take longer than the CPU needs for one image, unless it has many tiles.
    prefers_cpu = not options.device and not options.tile and [source.kind for source in sources] == ["image"]
    predictor = open_on("cpu" if prefers_cpu else options.device)
    if prefers_cpu and predictor.tile and device_names() != ["cpu"]:
        predictor = open_on(options.device)
    if options.show_keypoints and not all(runner.gives_keypoints for runner in predictor.models.runners):
        raise UserError("--show-keypoints needs a keypoint head, as a checkpoint or an export made with --raw")
    return predictor


def _draw_and_save(options: DetectOptions, outputs: DetectOutputs, sighting: Sighting) -> Seen:
    frame, image, exact, (height, width), seconds = sighting
    found, picture = replace(exact, boxes=exact.boxes.round()), image
    if options.view_img or not options.nosave:
        style = (options.line_thickness, not options.hide_labels, not options.hide_conf, options.show_keypoints)
        picture = draw_detections(image.copy(), found, outputs.names, *style)
    line = f"{height}x{width} {count_line(found, outputs.names)}, {1000 * seconds:.1f}ms"
    outputs.save_unordered(seen := Seen(frame, image, found, exact, picture, line))
    return seen


def _strip(weights: str) -> None:
    from asymyolo.models.weights.checkpoint_format import read_checkpoint

    path = locate(weights)
    if format_of(path) or path.suffix == ".weights" or not (checkpoint := read_checkpoint(path)).training:
        log.info(f"--update: {path} has no training state of ours to drop, and is left as it is")
        return
    checkpoint.training = None
    folder = path.absolute().parent
    run = OutputFolder(folder.parent if folder.name == "weights" else folder)
    name = path.absolute().relative_to(run.path).as_posix()
    if run.is_ours(name):  # so that its run goes on knowing it
        run.write(name, checkpoint.to_bytes(), durable=True)
    else:
        checkpoint.save(path)


def _look_at_all(
    options: DetectOptions, sources: list[Source], predictor: Predictor, tracker: Tracker | None, outputs: DetectOutputs
) -> int:
    """Returns how many sources could not be read, or not to their end."""
    places = {source: f"{source.kind} {index}/{len(sources)}" for index, source in enumerate(sources, start=1)}
    count, unreadable, start = 0, 0, time.perf_counter()
    with contextlib.ExitStack() as stack:
        viewer = stack.enter_context(contextlib.closing(Viewer())) if options.view_img else None
        if tracker:  # also after Ctrl-C
            stack.callback(lambda: outputs.save_counts(tracker.counts(predictor.names)))
        results = sightings(sources, predictor, options.vid_stride, tracker, partial(_draw_and_save, options, outputs))
        for seen in stack.enter_context(contextlib.closing(results)):
            if isinstance(seen, UserError):
                log.warning(str(seen))
                unreadable += 1
                continue
            outputs.save_in_order(seen)
            (source, number, *_), count = seen.frame, count + 1
            progress = {"image": "", "video": f" ({number}/{source.length})", "stream": f" ({number})"}[source.kind]
            log.info(f"{places[source]}{progress} {source.shown}: {seen.summary}")
            if viewer:
                viewer.show(source.shown if source.kind == "stream" else "asymyolo", seen.picture)
                if viewer.closed:
                    break
    predictor.report_cap()
    speed = speed_line(predictor.clock.milliseconds(count), (1, 3, *predictor.shape))
    log.info(f"{speed}; {count / (time.perf_counter() - start):.1f} images/s in all")
    return unreadable


def _detect(options: DetectOptions, sources: list[Source]) -> Path:
    tracker = Tracker() if options.track else None
    predictor = _open_predictor(options, sources)
    outputs = DetectOutputs(options, sources, predictor.names)
    try:
        with outputs:
            unreadable = _look_at_all(options, sources, predictor, tracker, outputs)
    except KeyboardInterrupt:  # the usual end of a stream
        with contextlib.suppress(OSError):  # the terminal may be gone
            log.info(f"Results saved to {outputs.folder.path}")
        raise
    log.info(f"Results saved to {outputs.folder.path}")
    if unreadable:
        raise UserError(f"{unreadable} of {len(sources)} files could not be read whole; they are named above")
    return outputs.folder.path


def detect(options: DetectOptions) -> Path:
    with tempfile.TemporaryDirectory() as downloads:
        folder = _detect(options, find_sources(options.source or "", Path(downloads), options.track))
    for weights in options.weights if options.update else []:
        _strip(weights)
    return folder
