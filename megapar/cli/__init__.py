"""The `megapar` command. A user's mistake ends in one message and a non-zero status.

Only the command that runs is imported, so `--help` does not wait for torch.
"""

import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence

from megapar import launched, monitor
from megapar.cli.grammar import parse
from megapar.errors import CheckpointError, CommError, ConfigError

__all__ = ["main"]

# Ranks that fail before they have met usually fail alike. The first speaks at once, and its
# launcher then ends the others, so one of those speaks only if it is still there after this long.
_PATIENCE_S = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default this process's arguments, and return its status."""
    args = parse(argv)
    try:
        importlib.import_module(f"megapar.cli.{args.command}").run(args)
    except BrokenPipeError:  # As in `megapar train | head`. Python flushes once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ConfigError, CheckpointError, CommError, OSError) as error:
        if launched.local_rank() > 0 and not monitor.is_on():
            time.sleep(_PATIENCE_S)
        message = f"megapar {args.command}: error: {error}"
        monitor.last_words(error, lambda: print(message, file=sys.stderr))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
