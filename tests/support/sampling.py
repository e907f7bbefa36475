"""Chooses which cases of a large parametrised test run in CI. The others are left to the sweeps.

Mark the test with `@pytest.mark.sampled(count)`.
"""

import collections
import random

import pytest


def sample(cases, count, seed):
    """Return the positions of `count` cases, each a dict of parameters.

    Every value of every parameter is used about equally often, so a sample that is large enough
    to hold each value does.
    """
    left = list(range(len(cases)))
    random.Random(seed).shuffle(left)
    uses, chosen = collections.Counter(), set()
    while left and len(chosen) < count:
        best = min(left, key=lambda position: sum(uses[x] for x in cases[position].items()))
        left.remove(best)
        chosen.add(best)
        uses.update(cases[best].items())
    return chosen


def _parameters(item):
    """Return the parts of a case's id, which unlike its values are the same in every process."""
    return dict(enumerate(item.callspec.id.split("-")))


def leave_the_rest_to_the_sweeps(items):
    """Add the `sweep` mark to the cases of each `sampled` test that are not in its sample."""
    tests = collections.defaultdict(list)
    for item in items:
        is_sampled = item.get_closest_marker("sampled") and hasattr(item, "callspec")
        if is_sampled and not item.get_closest_marker("sweep"):
            tests[item.path, item.originalname].append(item)
    for (_, name), cases in tests.items():
        (count,) = cases[0].get_closest_marker("sampled").args
        chosen = sample(list(map(_parameters, cases)), count, seed=name)
        for position, item in enumerate(cases):
            if position not in chosen:
                item.add_marker(pytest.mark.sweep)
