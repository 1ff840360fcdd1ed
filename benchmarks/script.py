"""What the scripts that time a list of backends share: their first arguments, and their errors."""

import sys
from collections.abc import Callable
from pathlib import Path

from commbackend import CommError
from commbackend._cli.usage import Parser, UsageError, argument_type
from commbackend.plugin import parse_count

count = argument_type(parse_count)


def new_parser(description: str | None, *backends: str) -> Parser:
    parser = Parser(description=description)
    default = f"default: {' '.join(backends)}"
    parser.add_argument("backends", nargs="*", default=list(backends), help=default)
    parser.add_argument("-n", "--ranks", type=count, default=2, help="default: 2")
    return parser


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (UsageError, CommError) as error:
        sys.exit(f"{Path(sys.argv[0]).stem}: error: {error}")
