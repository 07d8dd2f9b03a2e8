"""Runs the `mixfeed` command in this process."""

import json
import shlex

from mixfeed.cli.main import main


def command_runner(server, capsys):
    """Return a function that runs a line, and returns its output, its JSON or its error."""

    def run(line, status=0):
        try:
            ended_with = main(["--server", server.address, *shlex.split(line)])
        except SystemExit as exit:
            ended_with = exit.code
        output = capsys.readouterr()
        assert ended_with == status, output.err
        assert (output.out + output.err).replace("\n", "").isprintable()
        if status:
            assert output.err.count("\n") == 1
            return output.err
        return json.loads(output.out) if "--json" in line else output.out

    return run


def words(text):
    return [line.split() for line in text.splitlines()]
