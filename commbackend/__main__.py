"""The `commbackend` command. `status` must answer at once, and so goes round torch's import."""

import argparse
import signal
import sys


def main() -> int:
    if sys.argv[1:2] != ["status"] or sys.platform != "linux":
        from ._cli import main as run_any

        return run_any()
    from ._status import command

    parser = argparse.ArgumentParser("commbackend status", description=command.__doc__)
    command.add_arguments(parser)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        return command.run(parser.parse_args(sys.argv[2:]))
    except OSError as error:
        print(f"commbackend: error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
