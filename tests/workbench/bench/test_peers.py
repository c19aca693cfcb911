from unittest.mock import Mock

import pytest

from lanework.engine.device import hardware
from lanework.workbench.bench import peers


def test_a_timed_network_gives_its_memory_back_before_the_next_is_timed(monkeypatch, tmp_path):
    """Nine that had kept theirs once left the tenth too little."""
    calls = Mock()
    monkeypatch.setattr(hardware, "release_cached_memory", calls.release_cached_memory)
    settings = peers.settings_for("lenet", 2, device="cpu", schedules=("serial",), steps=1, profile=False)
    with pytest.raises(SystemExit, match="0"):
        peers._work(settings, tmp_path / "run.json", calls.phases)
    assert [call[0] for call in calls.mock_calls[-2:]] == ["release_cached_memory", "phases.end"]
