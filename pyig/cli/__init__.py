"""The command line: arguments in, one library call, files out."""

import os
import sys
import warnings
from collections.abc import Sequence

from pyig.cli.arguments import parser

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    args = parser().parse_args(argv)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # with huge pages, torch maps large activations far sooner
    try:
        from pyig.cli import commands  # only now, so that --help does not wait for torch

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"pyig: warning: {message}", file=sys.stderr)
            return getattr(commands, args.command)(args) or 0
    except (Exception, KeyboardInterrupt) as error:
        if args.traceback:
            raise
        interrupted = isinstance(error, KeyboardInterrupt)
        lines = ["interrupted" if interrupted else f"error: {_describe(error)}", *getattr(error, "__notes__", ())]
        print("pyig:", "\n".join(lines), file=sys.stderr)
        return _INTERRUPTED if interrupted else 1


def _describe(error: BaseException) -> str:
    if isinstance(error, ValueError | TypeError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}\nAdd --traceback to see where this happened."
