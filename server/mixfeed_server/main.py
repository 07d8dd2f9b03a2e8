"""The `mixfeed-server` command."""

import sys
from collections.abc import Sequence

from mixfeed.errors import MixfeedError, missing_extra
from mixfeed_server.logs import start_logging
from mixfeed_server.options import parse_options


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _start(sys.argv[1:] if arguments is None else arguments)
    except (MixfeedError, ModuleNotFoundError) as error:
        problem = missing_extra(error) if isinstance(error, ModuleNotFoundError) else error
        print(f"mixfeed-server: error: {problem}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _start(arguments: Sequence[str]) -> None:
    options = parse_options(arguments)
    start_logging(options.log_level, options.log_format, options.worker)
    # These need the [server] extra, which --help does not.
    from mixfeed_server.running import run
    from mixfeed_server.workers import supervise

    if options.worker is not None:
        return run(options)
    options.listen.check(is_guarded=options.insecure or options.is_secured)
    return run(options) if options.workers == 1 else supervise(options, arguments)


if __name__ == "__main__":
    sys.exit(main())
