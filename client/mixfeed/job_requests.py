"""Turns the options of jobs and edits into messages. The server judges what they mean."""

from collections.abc import Iterable, Mapping
from typing import Any

from mixfeed import checks
from mixfeed.errors import InvalidArgument
from mixfeed_proto.v1 import mixfeed_pb2 as pb

CHANGE_OPTIONS = [field.name for field in pb.Change.DESCRIPTOR.fields]
SPEC_OPTIONS = [f.name for f in pb.JobSpec.DESCRIPTOR.fields if not f.name.endswith("_by_dataset")]


def spec_message(options: Mapping[str, Any]) -> pb.JobSpec:
    """An option that is left out gets the server's default."""
    checks.keys("spec", options, SPEC_OPTIONS)
    shuffle, get = options.get("shuffle", ""), options.get
    if isinstance(shuffle, bool):
        shuffle = "auto" if shuffle else "none"
    spec = pb.JobSpec(
        weights=checks.weight_texts(get("weights")),
        global_batch_size=checks.integer("global_batch_size", get("global_batch_size"), 1),
        seed=checks.integer("seed", get("seed", 0), 0, checks.MAX_SEED),
        schedule=checks.text("schedule", get("schedule", "")),
        shuffle=checks.text("shuffle", shuffle),
        offset=checks.integer("offset", get("offset", 0)),
        seq_len=checks.optional_integer("seq_len", get("seq_len"), 1),
        overlap=checks.integer("overlap", get("overlap", 0)),
        last_batch=checks.text("last_batch", get("last_batch", "")),
        max_steps=checks.optional_integer("max_steps", get("max_steps"), 1),
        seal_ahead=checks.integer("seal_ahead", get("seal_ahead", 0)),
        stages=_stages(get("stages", ())),
    )
    if isinstance(policy := get("on_exhausted", ""), Mapping):
        for name, each in policy.items():
            spec.on_exhausted_by_dataset[checks.name("dataset", name)] = checks.text(
                "on_exhausted", each
            )
    else:
        spec.on_exhausted = checks.text("on_exhausted", policy)
    if isinstance(epochs := get("max_epochs"), Mapping):
        for name, each in epochs.items():
            spec.max_epochs_by_dataset[checks.name("dataset", name)] = checks.integer(
                "max_epochs", each, 1
            )
    elif epochs is not None:
        spec.max_epochs = checks.integer("max_epochs", epochs, 1)
    return spec


def change_message(label: str, options: Mapping[str, Any]) -> pb.Change:
    checks.keys(label, options, CHANGE_OPTIONS)
    get = options.get
    weights = None if get("weights") is None else checks.weight_texts(options["weights"])
    if weights == {}:
        raise InvalidArgument("weights is empty. Give the whole new mix, or leave it out.")
    return pb.Change(
        at_step=checks.optional_integer("at_step", get("at_step")),
        weights=weights,
        global_batch_size=checks.optional_integer("global_batch_size", get("global_batch_size"), 1),
        ramp_steps=checks.integer("ramp_steps", get("ramp_steps", 0)),
        batch_size_increment=checks.optional_integer(
            "batch_size_increment", get("batch_size_increment"), 1
        ),
        note=checks.text("note", get("note", "")),
    )


def _stages(stages: object) -> list[pb.Change]:
    if isinstance(stages, str | Mapping) or not isinstance(stages, Iterable):
        raise InvalidArgument(
            f"stages={checks.show(stages)} is not a list of stages, such as "
            '[{"at_step": 1000, "weights": {"web": 1}}]. In TOML, write each as [[stages]].'
        )
    messages = []
    for number, stage in enumerate(stages):
        with checks.blamed_on(f"stages[{number}]"):
            messages.append(change_message("The stage", stage))
    return messages
