"""mixfeed job edit, withdraw and fork"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from mixfeed import checks
from mixfeed.cli.output import counted, print_json
from mixfeed.cli.parsing import add_command, add_number, by_dataset, given
from mixfeed.client import Client
from mixfeed.job_requests import CHANGE_OPTIONS


def declare(group: Any) -> None:
    edit = add_command(group, "edit", "change the mix or the batch size from a step on", _edit)
    withdraw = add_command(group, "withdraw", "take back an edit that is not sealed", _withdraw)
    fork = add_command(group, "fork", "copy a job, open to edits from a step on", _fork)
    for command in (edit, withdraw, fork):
        command.add_argument("job_id", metavar="job")
    add_edit_flags(edit, "the edit")
    add_number(withdraw, "--at-step", "the step of the edit or stage", required=True)
    fork.add_argument("new_job_id", metavar="new", help="the fork's name")
    add_number(fork, "--at-step", "the step of the checkpoint to go on from", required=True)
    add_number(fork, "--skip-steps", "leave out this many of the parent's steps from there (0)")
    add_number(fork, "--max-steps", "a new step limit (default: the parent's)")
    fork.add_argument("--note", metavar="TEXT", help="is kept in the fork's history")


def add_edit_flags(command: ArgumentParser, title: str) -> None:
    flags = command.add_argument_group(title)
    add_number(flags, "--at-step", "default: the first unsealed step")
    flags.add_argument(
        "--weights",
        nargs="+",
        action="extend",
        metavar="DATASET=WEIGHT",
        help="the whole new mix; a dataset that is left out pauses",
    )
    add_number(flags, "--global-batch-size", "the new number of samples per step")
    add_number(flags, "--ramp-steps", "move there in a straight line, over this many steps (0)")
    add_number(flags, "--batch-size-increment", "by how much a ramp changes the size at a time")
    add_number(flags, "--world-size", "the number of ranks, if the run will be resized by then")
    flags.add_argument("--note", metavar="TEXT", help="is kept in the job's history")


def edit_options(flags: Namespace) -> dict[str, Any]:
    options = given(flags, *CHANGE_OPTIONS)
    if flags.weights:
        options["weights"] = by_dataset("--weights", flags.weights, "WEIGHT")
    return options


def _edit(client: Client, flags: Namespace) -> None:
    step = client.edit_job(flags.job_id, **edit_options(flags), world_size=flags.world_size)
    if flags.json:
        print_json({"job_id": flags.job_id, "step": step})
        return
    print(f"Job {flags.job_id!r} has the edit from step {step}.")
    # A stage that everyone has forgotten would undo the edit without a word.
    later = {
        entry.at_step
        for entry in client.job_history(flags.job_id)
        if entry.at_step > step and not entry.is_withdrawn
        if (flags.weights and entry.weights)
        or (flags.global_batch_size and entry.global_batch_size)
    }
    if later:
        print(
            f"It changes again at step {checks.listed(map(str, sorted(later)))}. "
            "`mixfeed job withdraw` takes a change back."
        )


def _withdraw(client: Client, flags: Namespace) -> None:
    client.withdraw_edit(flags.job_id, flags.at_step)
    if flags.json:
        print_json({"job_id": flags.job_id, "withdrawn": flags.at_step})
    else:
        print(f"Withdrew the latest change at step {flags.at_step} of job {flags.job_id!r}.")


def _fork(client: Client, flags: Namespace) -> None:
    options = given(flags, "skip_steps", "max_steps", "note")
    fork = client.fork_job(flags.job_id, flags.new_job_id, flags.at_step, **options)
    if flags.json:
        print_json(asdict(fork))
        return
    skipping = f", skipping {counted(flags.skip_steps, 'step')}" if flags.skip_steps else ""
    print(
        f"Forked job {fork.job_id!r} from {flags.job_id!r} at step {flags.at_step}{skipping}. "
        "A checkpoint from that step or before loads into it."
    )
