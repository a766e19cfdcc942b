"""Placement at its worst: every prompt goes to another worker, in any direction.

Several routers with stale loads can do this, so workers must get through it by themselves.
"""

from unittest import mock

from disagg_router.dispatch.auto_split import ByLearnedCosts


def crossed_placement(world):
    def handed_off(self, options):
        least = min(map(self._faults, options))
        option = world.random.choice([each for each in options if self._faults(each) == least])
        sources = [*self._usable_prefills(option.decode, option.decode.sources)]
        if not sources or not self._hands_off:
            return option
        source = world.random.choice(sources)
        return option._replace(prefill=source, computed_on=source, cached_tokens=0)

    return mock.patch.object(ByLearnedCosts, "_best", handed_off)
