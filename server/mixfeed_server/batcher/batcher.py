"""The public face of the in-process engine."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeGuard

from mixfeed import checks
from mixfeed.checks import Weight
from mixfeed.errors import InvalidArgument, StateMismatch
from mixfeed_server import mix
from mixfeed_server.batcher import state
from mixfeed_server.batcher.registry import Registry
from mixfeed_server.batcher.sources import Lengths, Sources, empty_dataset_error
from mixfeed_server.batcher.stream import EndOfStream, Place, Stream
from mixfeed_server.mix import OnExhausted


class DataBatcher:
    """Mixes a registry's datasets by weight into batches of exactly `batch_size` samples.

    All ranks walk one global stream, `batch_size * world_size` samples a step, and each keeps its
    own contiguous share. So they have the same state and end at the same step.

    Args:
        registry: Any object with `get_iterator(name, offset=0)`. Samples are never looked into.
        datasets: Dataset names mapped to weights, or a list of names to go with `weights`.
        weights: One weight per name in `datasets`: an integer, a decimal, or "size" for all.
        batch_size: Samples per batch on this rank.
        offset: The position in the global stream at which to start.
        schedule: "exact" spreads each dataset evenly; "stochastic" draws each slot by chance.
        seed: Selects the stochastic schedule's draws.
        on_exhausted: What happens when a dataset runs out, for all or by name: "repeat" it,
            "stop" the batcher, or "drop" it and share its weight among the others.
    """

    @checks.known_options
    def __init__(
        self,
        registry: Registry,
        datasets: Mapping[str, Weight] | Iterable[str] | None = None,
        weights: Mapping[str, Weight] | Iterable[Weight] | None = None,
        batch_size: int | None = None,
        *,
        offset: int = 0,
        schedule: mix.Schedule = "exact",
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        on_exhausted: OnExhausted | Mapping[str, OnExhausted] = "repeat",
    ) -> None:
        most = mix.MAX_GLOBAL_BATCH_SIZE
        world_size = checks.integer("world_size", world_size, 1, most)
        batch_size = checks.integer("batch_size", batch_size, 1, most // world_size)
        first = mix.check_rank(rank, world_size) * batch_size
        self._share = slice(first, first + batch_size)
        self._sources = Sources(registry)
        self._weights, lengths = self._parse_weights(_paired(datasets, weights))
        self._settings = state.Settings(
            weights=self._weights,
            global_batch_size=batch_size * world_size,
            schedule=checks.choice("schedule", schedule, mix.SCHEDULES),
            seed=checks.integer("seed", seed, 0, checks.MAX_SEED),
            on_exhausted=_check_policies(on_exhausted, self._weights),
        )
        self._refuse_empty(self._weights, lengths)
        # The jump waits for first use: a state that is loaded before then makes it needless.
        self._pending_jump = mix.check_offset(offset, schedule)
        phase = mix.first_phase(schedule, self._weights, self._settings.seed)
        self._restart(Place(0, phase), Lengths(lengths))

    def next_batch(self) -> list[Any]:
        """Return this rank's next batch. If that fails, the batcher stays where it was.

        When no whole step is left, the error is both an EndOfJob and a StopIteration.
        """
        self._jump_if_pending()
        place, lengths = self._stream.place, self._sources.lengths
        try:
            return self._stream.read(self._settings.global_batch_size)[self._share]
        except BaseException:
            self._restart(place, lengths)
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        return self.next_batch()

    def set_weights(self, weights: Mapping[str, Weight]) -> None:
        """Replace the whole mix from the next batch on. Each dataset goes on where it stopped."""
        whole, lengths = self._parse_weights(weights)
        self._refuse_empty(whole, lengths)
        self._jump_if_pending()
        try:
            self._stream.reweight(whole)
        except EndOfStream as error:
            raise InvalidArgument(f"These weights leave nothing to draw. {error}") from None
        self._weights = whole
        old = self._sources.lengths
        self._sources.lengths = replace(old, known={**lengths, **old.known})

    def state_dict(self) -> dict[str, Any]:
        """Return a small JSON-able state, the same on every rank."""
        self._jump_if_pending()
        return state.save(self._settings, self._weights, self._stream.place, self._sources.lengths)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, on any rank and world size with the same global batch size."""
        settings, weights, place, lengths = state.load(state_dict, self._settings)
        stated = self._sources.stated_lengths(place.phase.names)
        saved = {name: lengths.known.get(name, length) for name, length in stated.items()}
        if difference := mix.differences(
            {"size": saved}, {"size": stated}, "in the state", "in the registry"
        ):
            raise StateMismatch(f"The state is from other data: {difference}.")
        self._settings, self._weights, self._pending_jump = settings, weights, 0
        self._restart(place, replace(lengths, known={**lengths.known, **stated}))

    save_state = state_dict
    load_state = load_state_dict

    def _restart(self, place: Place, lengths: Lengths) -> None:
        self._sources.lengths = lengths
        self._stream = Stream(self._sources, place, self._settings.policy)

    def _jump_if_pending(self) -> None:
        if self._pending_jump:
            stream = Stream(self._sources, self._stream.place, self._settings.policy)
            stream.jump(self._pending_jump)
            self._stream, self._pending_jump = stream, 0

    def _parse_weights(self, weights: object) -> tuple[dict[str, int], dict[str, int]]:
        """Return the whole weights, and the lengths that the registry states."""
        texts = checks.weight_texts(weights)
        lengths = self._sources.stated_lengths(texts)

        def size_of(name: str) -> int:
            if name not in lengths:
                raise InvalidArgument(f"A weight of 'size' needs registry.size({name!r}).")
            return lengths[name]

        return mix.parse_weights(texts, size_of), lengths

    def _refuse_empty(self, weights: Mapping[str, int], lengths: Mapping[str, int]) -> None:
        for name, weight in weights.items():
            if weight and lengths.get(name) == 0 and self._settings.policy(name) == "repeat":
                raise empty_dataset_error(name)


def _paired(datasets: object, weights: object) -> object:
    """Return one mapping of names to weights from either way of giving them."""
    if weights is None or datasets is None:
        return weights if datasets is None else datasets
    if not (_is_list(datasets) and (_is_list(weights) or weights == "size")):
        raise InvalidArgument(
            "Give either a mapping of dataset names to weights, or a list of datasets and a list "
            "of weights; then give batch_size= by keyword."
        )
    names = [checks.name("dataset", name) for name in datasets]
    values = list(weights) if _is_list(weights) else [weights] * len(names)
    if len(names) != len(values):
        raise InvalidArgument(f"There are {len(names)} datasets but {len(values)} weights.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidArgument(f"Dataset {twice[0]!r} is listed more than once.")
    return dict(zip(names, values, strict=True))


def _is_list(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping | set | frozenset)


def _check_policies(
    on_exhausted: object, weights: Mapping[str, int]
) -> OnExhausted | dict[str, OnExhausted]:
    if not isinstance(on_exhausted, Mapping):
        return checks.choice("on_exhausted", on_exhausted, mix.POLICIES)
    for name in on_exhausted.keys() - weights.keys():
        hint = checks.suggestion(name, weights, "The mix has")
        raise InvalidArgument(f"on_exhausted names {checks.show(name)}, not in the mix. {hint}")
    return {
        name: checks.choice(f"on_exhausted[{name!r}]", policy, mix.POLICIES)
        for name, policy in on_exhausted.items()
    }
