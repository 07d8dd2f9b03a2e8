"""Which sample stands where. Integers in, integers out: no I/O and no random generator.

    (step, rank) -> positions -> (dataset, draw) -> (epoch, index)
       slicing       schedule         shuffle

Stored jobs depend on every constant and rounding in this package. A change to any result needs a
new ORDER_VERSION, with the old one kept; the golden sequences in the tests hold the line.
Callers validate their input: nothing here explains a mistake to a user.
"""

ORDER_VERSION = 1

# Leaves room in int64 for the last step's own positions.
MAX_POSITION = 2**62

# Stands for "never" among steps and positions.
ENDLESS = 2**63 - 1
