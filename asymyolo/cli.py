"""From a command line or keyword arguments to a workflow. Nothing heavy is imported until the inputs are found."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from asymyolo import __version__, flags
from asymyolo.models.scales import find_model_yaml
from asymyolo.models.weights.file_lookup import locate
from asymyolo.options import Options
from asymyolo.user_modules import import_user_modules
from asymyolo.utils.errors import UserError, install_advice, memory_advice, nearest
from asymyolo.utils.io.files import find_data, find_file
from asymyolo.utils.secrets import is_url, note_secrets, scrub

COMMANDS: dict[str, tuple[type[Options], str]] = {
    "train": (flags.TrainOptions, "training.workflow:train"),
    "val": (flags.ValOptions, "validation.workflow:validate"),
    "detect": (flags.DetectOptions, "detection.workflow:detect"),
    "export": (flags.ExportOptions, "exporting.workflow:export"),
    "compare": (flags.CompareOptions, "comparison.workflow:compare"),
    "summary": (flags.SummaryOptions, "inspection:print_summary"),
    "check-gpu": (flags.CheckOptions, "diagnostics.workflow:check_gpu"),
}


def _find_inputs(options: Options) -> None:
    """Fail on a mistyped path now, before seconds of imports and before any download."""
    values = options.values()
    if isinstance(options, flags.DetectOptions):
        source = options.source
        if source is None:
            raise UserError("give --source: an image, a folder, a video, a URL, or a camera number such as 0")
        special = is_url(source) or source.isdigit() or source.startswith("screen") or set(source) & set("*?[")
        if not special and not os.path.exists(os.path.expanduser(source)):
            raise UserError(f"source not found: {source}")
    finders: dict[str, Callable[[str], object]] = {
        "data": find_data,
        "cfg": find_model_yaml,
        "hyp": partial(find_file, what="hyp YAML"),
        "weights": locate,
    }
    for name, find in finders.items():
        if name in options.given and values.get("resume") is None:
            for path in filter(None, values[name] if isinstance(values[name], list) else [values[name]]):
                find(path)


def execute(command: str, options: Options) -> Any:
    _find_inputs(options)
    import_user_modules(options.values()["imports"] or [])
    module, _, function = COMMANDS[command][1].partition(":")
    with memory_advice("--batch-size or --imgsz" if "batch_size" in options.values() else "--imgsz"), install_advice():
        from asymyolo.utils.parallel import no_garbage_collection

        with no_garbage_collection():
            workflow = getattr(import_module(f"asymyolo.{module}"), function)
        return workflow(options)


def call(command: str, **values: Any) -> Any:
    """A script's `run()`. A mistake raises UserError."""
    return execute(command, COMMANDS[command][0].from_values(values))


def _dispatch(arguments: Sequence[str]) -> None:
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "--version"):
        lines = [f"  {name:<11}{kind.__doc__}" for name, (kind, _) in COMMANDS.items()]
        print(f"asymyolo {__version__}\nusage: asymyolo COMMAND [--help]", *lines, sep="\n")
        return
    if command not in COMMANDS:
        raise UserError(f"unknown command '{command}'; {nearest(command, COMMANDS)}")
    script = os.path.basename(sys.argv[0])
    program = script if script.endswith(".py") and script != "__main__.py" else f"asymyolo {command}"
    options = COMMANDS[command][0].from_args(rest, program)
    # Our matrices are tiny, and BLAS threads that spin between them take cores from the network.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from asymyolo.utils.parallel import keep_freed_memory

    keep_freed_memory()
    _stop_tidily_on_signals()
    execute(command, options)


def _stop_tidily_on_signals() -> None:
    """A stopped service or a closed terminal acts as Ctrl-C does: videos are finished, and scratch files removed."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored
            signal.signal(number, signal.default_int_handler)


def main(arguments: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # the last search for garbage takes a tenth of a short run, and frees nothing of use
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the console cannot show must not end a run
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    for argument in arguments:
        note_secrets(argument.partition("=")[2] if argument.startswith("--") else argument)
    try:
        _dispatch(arguments)
    except (UserError, OSError) as error:
        sys.exit(scrub(f"error: {error}"))
    except Exception:
        sys.exit(scrub(traceback.format_exc().rstrip()))
    except KeyboardInterrupt:
        hint = "; --resume goes on from the last epoch" if arguments[:1] == ["train"] else ""
        with contextlib.suppress(OSError):  # the terminal may be gone
            print(f"\ninterrupted{hint}", file=sys.stderr)
        sys.exit(130)
