"""The API's results for a source of many images."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from asymyolo.detection.sightings import one_at_a_time, sightings
from asymyolo.detection.sources import Source, find_sources
from asymyolo.detection.tracking import Tracker
from asymyolo.inference.predictor import Predictor
from asymyolo.inference.results import Results
from asymyolo.utils.errors import UserError, log


class Stream(Iterator[Results]):
    """The results of a folder, video or stream, one image at a time. Only a few are worked out ahead.

    Files that cannot be read are named in the log, and raise an error when all the others have been given.
    """

    def __init__(self, source: str, predictor: Callable[[bool], Predictor], stride: int, track: bool) -> None:
        self._tracker, self._downloads = Tracker() if track else None, tempfile.TemporaryDirectory()
        sources = find_sources(source, Path(self._downloads.name), track)
        if (sources[0].kind != "stream" and len(sources) == 1) and not os.path.exists(sources[0].address):
            raise UserError(f"source not found: {source}")
        self._predictor = predictor(one_at_a_time(sources))
        self._results = self._each(sources, self._predictor, stride, self._tracker, self._downloads)

    @staticmethod  # with no reference to the stream, a loop that is left early ends the threads at once
    def _each(
        sources: Sequence[Source], predictor: Predictor, stride: int, tracker: Tracker | None, scratch: Any
    ) -> Generator[Results, None, None]:
        errors, count = [], 0
        with scratch, contextlib.closing(sightings(sources, predictor, stride, tracker, lambda one: one)) as each:
            for one in each:
                if isinstance(one, UserError):
                    log.warning(str(one))
                    errors.append(one)
                    continue
                count += 1
                times, name = predictor.clock.milliseconds(count), f"{one.frame.stem}.jpg"
                results = Results([one.image], [one.found], [name], predictor.names, times, (1, 3, *one.shape))
                source, results.frame, _, results.time = one.frame
                results.source = source.shown
                yield results
        predictor.report_cap()
        if errors:
            raise UserError(f"{len(errors)} of {len(sources)} files could not be read whole, such as {errors[0]}")

    @property
    def counts(self) -> dict[str, int]:
        """The distinct objects of each class so far."""
        if self._tracker is None:
            raise UserError("objects are counted only with track=True")
        return self._tracker.counts(self._predictor.names)

    def __next__(self) -> Results:
        return next(self._results)

    def close(self) -> None:
        self._results.close()
