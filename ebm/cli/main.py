"""`ebm COMMAND key=value ...`, and the scripts of the same names."""

import atexit
import gc
import sys

from ebm.cli import console
from ebm.cli.help import help_text
from ebm.errors import EBMError

COMMANDS = {
    "train": "fit an energy and compare it with a GMM and a KDE",
    "sample": "draw rows or images from a trained model",
    "evaluate": "write a run's metrics.json and report.html again",
    "predict": "give each row its target's mean and interval, or its likeliest category",
    "score": "give each row or image its density, outlier score and p-value",
    "impute": "fill empty cells, with intervals, or the holes in images",
    "denoise": "remove Gaussian noise of a stated size from a file or from images",
}
USAGE = "\n".join(
    [
        "usage: ebm COMMAND [key=value ...]\n",
        *(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()),
        "\n`ebm COMMAND --help` lists a command's settings. For example:",
        "  ebm train data=table data.path=table.csv out=runs/table",
        "  ebm sample checkpoint=runs/table n=1000 out=samples.csv",
    ]
)


def main(command: str | None = None, arguments: list[str] | None = None) -> None:
    console.use_utf8()
    arguments = sys.argv[1:] if arguments is None else arguments
    if command is None:
        if not arguments or arguments[0] in ("-h", "--help"):
            print(USAGE)
            return
        if arguments[0] == "--version":
            from importlib.metadata import version  # slow, and --help should not wait for it

            print(f"ebm {version('ebm')}")
            return
        command, *arguments = arguments
    try:
        _dispatch(command, arguments)
    except (EBMError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


def _dispatch(command: str, arguments: list[str]) -> None:
    if command not in COMMANDS:
        raise EBMError(f"Unknown command {command!r}; choose from {', '.join(COMMANDS)}.")
    if {"-h", "--help"} & set(arguments):
        print(f"ebm {command}: {COMMANDS[command]}\n\n{help_text(command)}")
        return
    # The imports make millions of lasting objects, which the collector would keep walking.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Imported here so that --help never waits for Hydra.
    from ebm.cli.arguments import parse
    from ebm.cli.launching import launch

    launch(parse(command, arguments))
