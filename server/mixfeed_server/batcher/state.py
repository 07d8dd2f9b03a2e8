"""A DataBatcher's saved state, as a plain JSON-able dict."""

from typing import Annotated, Any, Literal

import msgspec

from mixfeed import checks
from mixfeed.errors import StateMismatch
from mixfeed_server.batcher.sources import Lengths
from mixfeed_server.batcher.stream import Place
from mixfeed_server.mix import OnExhausted, Schedule, differences
from mixfeed_server.order import MAX_POSITION
from mixfeed_server.order.exact import ExactPhase
from mixfeed_server.order.phases import Phase
from mixfeed_server.order.stochastic import StochasticPhase
from mixfeed_server.order.weights import MAX_TOTAL

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_POSITION + 2**61)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a batcher was built with, less what may differ on resume: rank, world size, offset."""

    weights: dict[str, _Count]
    global_batch_size: int
    schedule: Schedule
    seed: int
    on_exhausted: OnExhausted | dict[str, OnExhausted]

    def policy(self, name: str) -> OnExhausted:
        if isinstance(self.on_exhausted, str):
            return self.on_exhausted
        return self.on_exhausted.get(name, "repeat")


class _State(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    order_version: Literal[1]
    settings: Settings
    position: _Count
    weights: dict[str, _Count]  # as last set, before any dataset was dropped from them
    phase_start: _Count
    phase_weights: dict[str, _Count]
    draws: dict[str, _Count]  # before phase_start
    debts: dict[str, int]
    lengths: dict[str, _Count]
    jumped: list[str]
    dropped: list[str]


def save(
    settings: Settings, weights: dict[str, int], place: Place, lengths: Lengths
) -> dict[str, Any]:
    phase = place.phase.advance(place.position)
    state = _State(
        version=1,
        order_version=1,
        settings=settings,
        position=place.position,
        weights=weights,
        phase_start=phase.start,
        phase_weights=dict(phase.weights),
        draws=dict(phase.draws),
        debts=dict(phase.debts) if isinstance(phase, ExactPhase) else {},
        lengths=dict(lengths.known),
        jumped=sorted(lengths.jumped),
        dropped=sorted(place.dropped),
    )
    saved: dict[str, Any] = msgspec.to_builtins(state, order="deterministic")
    return saved


def load(saved: object, ours: Settings) -> tuple[Settings, dict[str, int], Place, Lengths]:
    """Return what `save` was given, if a batcher with our settings can go on from it."""
    try:
        state = msgspec.convert(saved, _State)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise StateMismatch(
            f"This is not a DataBatcher state that this release can read: {checks.show(str(error))}"
        ) from None

    # A relaunched program may pass either the first weights or the latest.
    theirs = state.settings
    if ours.weights == state.weights:
        theirs = msgspec.structs.replace(theirs, weights=state.weights)
    old, new = msgspec.structs.asdict(theirs), msgspec.structs.asdict(ours)
    if difference := differences(old, new, "in the state", "in this batcher"):
        raise StateMismatch(f"The state is from an incompatible DataBatcher: {difference}.")

    place = Place(state.position, _phase(state), frozenset(state.dropped))
    return state.settings, state.weights, place, Lengths(state.lengths, frozenset(state.jumped))


def _phase(state: _State) -> Phase:
    start, weights = state.phase_start, dict(sorted(state.phase_weights.items()))
    is_exact = state.settings.schedule == "exact"
    if not (
        0 < sum(weights.values()) <= MAX_TOTAL
        and state.draws.keys() <= weights.keys()
        and sum(state.draws.values()) == start
        and (start <= state.position if is_exact else start == state.position)
    ):
        raise StateMismatch("The state is damaged: its weights, draws and position do not agree.")
    if is_exact:
        return ExactPhase(start, weights, state.draws, state.debts)
    return StochasticPhase(start, weights, state.draws, state.settings.seed)
