import gc

import pytest

from lanework.engine.device.garbage import no_collections, no_full_collections, rare_collections


@pytest.mark.parametrize("was_enabled", [True, False])
def test_overlapping_contexts_leave_the_collector_as_it_was(was_enabled):
    thresholds = gc.get_threshold()
    if not was_enabled:
        gc.disable()
    try:
        with no_full_collections, no_collections:
            with rare_collections, no_collections:
                assert gc.get_threshold()[0] >= 200_000
            assert not gc.isenabled() and gc.get_threshold()[0] == thresholds[0]
        assert (gc.isenabled(), gc.get_threshold()) == (was_enabled, thresholds)
    finally:
        gc.enable()
