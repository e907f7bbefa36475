"""What may be known about a pattern, as the bits of one integer. csrc/common/facts.h agrees."""

VALID = 1  # pointers and indices are within their bounds
SORTED = 2  # no entry comes before the one that precedes it
UNIQUE = 4  # no position is stored twice
DISORDERED = 8  # it was looked at, and is not canonical
FLAGGED = 16  # its tensor claims to be canonical, perhaps falsely
CANONICAL = VALID | SORTED | UNIQUE
LONGEST_SHIFT = 8  # the bits from here on hold the longest row plus one, or 0 if it is unknown
BITS = (1 << LONGEST_SHIFT) - 1
