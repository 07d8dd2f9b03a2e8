"""A short round of fuzzing, the same on every run. `make fuzz` runs a longer one."""

from tests.fuzz.run import try_input
from tests.fuzz.targets import all_targets

INPUTS = 150


def test_damaged_inputs_give_a_result_or_a_mixfeed_error(tmp_path):
    with all_targets(tmp_path) as targets:
        for target in targets.values():
            for sample in target.samples:  # one that is refused would leave the parser untried
                target.parse(target.encode(sample))
            for number in range(INPUTS):
                try_input(target, 0, number)
