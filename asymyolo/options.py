"""Options declared once, as dataclass fields, for the command line, `run()`, opt.yaml and the flag reference."""

import argparse
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NoReturn, Self

from asymyolo.utils.errors import UserError, nearest
from asymyolo.utils.secrets import note_secrets

Kind = Callable[[Any], Any]


def text(value: Any) -> str:
    note_secrets(given := os.fspath(value) if isinstance(value, os.PathLike) else str(value))
    return given


def switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("must be True or False")
    return bool(value)


def number(low: float, high: float = math.inf, whole: bool = True) -> Kind:
    def convert(value: Any) -> float:
        try:
            parsed = float(value)
        except (TypeError, ValueError):
            parsed = math.nan
        if not low <= parsed <= high or (whole and not parsed.is_integer()):
            bounds = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
            raise ValueError(f"must be a {'whole ' * whole}number {bounds}")
        return int(parsed) if whole else parsed

    return convert


def or_word(kind: Kind, word: object, meaning: object) -> Kind:
    """`kind`, or one more spelling with a meaning of its own."""

    def convert(value: Any) -> Any:
        try:
            return meaning if str(value).lower() == str(word) else kind(value)
        except ValueError as error:
            raise ValueError(f"{error}, or {word}") from error

    return convert


def one_of(*choices: Any) -> Kind:
    def convert(value: Any) -> Any:
        by_text = {str(choice).lower(): choice for choice in choices}
        if str(value).lower() not in by_text:
            raise ValueError(f"must be one of {', '.join(map(str, choices))}")
        return by_text[str(value).lower()]

    return convert


BEST = "auto"  # in place of a confidence: each class's own best
Confidence = tuple[Any, Any]  # a class, or None for all; and a number, or BEST


def confidence(value: Any) -> list[Confidence]:
    """From 0.4, "auto", "cat=0.4" or {"cat": 0.4}."""
    fraction = number(0, 1, whole=False)
    if isinstance(value, Mapping):
        return [(name, fraction(own)) for name, own in value.items()]
    name, equals, own = value.rpartition("=") if isinstance(value, str) else ("", "", value)
    try:
        return [(name, fraction(own))] if equals else [(None, BEST if str(own).lower() == BEST else fraction(own))]
    except ValueError as error:
        raise ValueError(f"{error}, {BEST}, or such as cat=0.4") from error


def as_given(kind: Kind) -> Kind:
    """Check a value, but leave it to be converted when more is known."""

    def check(value: Any) -> Any:
        kind(value)
        return value

    return check


@dataclass(frozen=True)
class Flag:
    help: str
    kind: Kind = text
    many: int = 0  # for a list, the most values it takes
    bare: Any = None  # the value when the flag is given with none
    off: Any = None  # the value when `run()` is given False, if not the default
    aliases: tuple[str, ...] = ()
    ours: bool = False  # YOLOv5 lacks it, so it gives way to YOLOv5's flags where a prefix fits both


def option(default: Any, help: str, kind: Kind = text, **more: Any) -> Any:
    flag = Flag(help, switch if default is False and kind is text else kind, **more)
    return field(default_factory=lambda: default, metadata={"flag": flag, "default": default})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


@dataclass
class Options:
    refused: ClassVar[Mapping[str, str]] = {}  # YOLOv5's flags that we do not support, and what to use instead
    given: frozenset[str] = frozenset()  # the options that the user set

    @classmethod
    def flags(cls) -> dict[str, tuple[Flag, Any]]:
        return {f.name: (f.metadata["flag"], f.metadata["default"]) for f in fields(cls) if f.metadata}

    @classmethod
    def _spellings(cls) -> dict[str, str]:
        """Each way to write an option, with hyphens, and the option's name."""
        spellings = {name.replace("_", "-"): name for name in cls.refused}
        for name, (flag, _) in cls.flags().items():
            spellings.update(dict.fromkeys([name.replace("_", "-"), *flag.aliases], name))
        return spellings

    @classmethod
    def _resolve(cls, typed: str) -> str:
        """The option that a spelling, or a unique prefix of one, stands for."""
        spellings, flags, key = cls._spellings(), cls.flags(), typed.replace("_", "-")
        found = {spellings[key]} if key in spellings else {n for s, n in spellings.items() if s.startswith(key)}
        found = {name for name in found if name not in flags or not flags[name][0].ours} or found
        if not found:
            raise UserError(f"unknown option --{typed}; {nearest(key, spellings)}")
        if len(found) > 1:
            raise UserError(f"--{typed} could be {' or '.join('--' + n.replace('_', '-') for n in sorted(found))}")
        if (name := found.pop()) in cls.refused:
            raise UserError(f"--{name} is not supported: {cls.refused[name]}")
        return name

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """From keyword arguments. None means the default."""
        checked = {}
        for typed, value in values.items():
            if value is None or (typed in cls.refused and value in (False, "", -1)):
                continue
            flag, default = cls.flags()[name := cls._resolve(typed)]
            if flag.bare is not None and isinstance(value, bool):
                checked[name] = flag.bare if value else default if flag.off is None else flag.off
                continue
            try:
                items = list(value) if flag.many and isinstance(value, list | tuple) else [value]
                if not 1 <= len(items) <= max(flag.many, 1):
                    raise ValueError(f"takes from 1 to {flag.many} values")
                checked[name] = [flag.kind(item) for item in items] if flag.many else flag.kind(value)
            except ValueError as error:
                raise UserError(f"--{name.replace('_', '-')} {' '.join(map(str, items))}: {error}") from error
        return cls(given=frozenset(checked), **checked)

    @classmethod
    def parser(cls, program: str) -> argparse.ArgumentParser:
        parser = _Parser(program, description=cls.__doc__, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        every_spelling = cls._spellings()
        for name, (flag, default) in cls.flags().items():
            spellings = ["--" + spelling for spelling, target in every_spelling.items() if target == name]
            shown = f" (default: {describe_default(default)})" if describe_default(default) else ""
            shape: dict[str, Any] = {"nargs": "+" if flag.many else None, "metavar": "X"}
            if flag.kind is switch:
                shape = {"action": "store_true"}
            elif flag.bare is not None:
                shape.update(nargs="?", const=True)
            parser.add_argument(*spellings, dest=name, help=flag.help.replace("%", "%%") + shown, **shape)
        return parser

    @classmethod
    def from_args(cls, arguments: Sequence[str], program: str) -> Self:
        def spelled_out(argument: str) -> str:
            typed, equals, value = argument[2:].partition("=")
            if argument in ("--h", "--he", "--hel", "--help"):
                return "--help"
            if not argument.startswith("--") or not typed:
                return argument
            return f"--{cls._resolve(typed).replace('_', '-')}{equals}{value}"

        return cls.from_values(vars(cls.parser(program).parse_args(list(map(spelled_out, arguments)))))

    def chosen(self, name: str) -> Any:
        """An option's value if the user set it, or else None."""
        return getattr(self, name) if name in self.given else None

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.flags()}


def describe_default(default: Any) -> str:
    if default is None or default is False:
        return ""
    return " ".join(map(str, default)) if isinstance(default, list) else str(default)
