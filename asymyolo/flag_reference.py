"""The flag reference, made from the options: python -m asymyolo.flag_reference > docs/flags.md"""

from asymyolo.cli import COMMANDS
from asymyolo.options import describe_default

INTRODUCTION = """# Flags

Made from `asymyolo/flags.py` by `make docs`. Any unique prefix of a flag works, such as `--batch` or `--conf`, and
so do `_` and `-` alike. Each script has a `run()` that takes the same names as keywords.
"""


def flag_reference() -> str:
    lines = [INTRODUCTION]
    for command, (options, _) in COMMANDS.items():
        script = {"summary": "models/yolo.py", "check-gpu": "python -m asymyolo check-gpu"}.get(
            command, f"{command}.py"
        )
        lines += [f"## {script}\n", f"{options.__doc__} Installed, it is `asymyolo {command}`.\n"]
        lines += ["| Flag | Default | Meaning |", "|---|---|---|"]
        for name, (flag, default) in options.flags().items():
            spellings = ", ".join(f"`--{spelling}`" for spelling in (name.replace("_", "-"), *flag.aliases))
            meaning = flag.help.replace("<", "&lt;")
            lines.append(f"| {spellings} | {describe_default(default)} | {meaning} |")
        lines += [f"| `--{name.replace('_', '-')}` | | refused: {reason} |" for name, reason in options.refused.items()]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(flag_reference(), end="")
