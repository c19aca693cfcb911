from types import SimpleNamespace

from streamlit.runtime.state import SessionState

from lanework.workbench.server import polls


def test_polls_are_skipped_until_there_is_news_or_the_visitor_acts(monkeypatch):
    state, news = {}, []
    monkeypatch.setattr(polls.st, "session_state", state)

    def draw(fragment_ids):
        monkeypatch.setattr(polls, "get_script_run_ctx", lambda: SimpleNamespace(fragment_ids_this_run=fragment_ids))
        polls.skip_while(lambda: not news)

    assert not polls.is_needless(SessionState(), "strip")
    for fragment_ids in (None, ["strip", "table"]):
        draw(fragment_ids)
        assert not polls.is_needless(state, "strip")
    draw(["strip"])
    assert [polls.is_needless(state, name) for name in ("strip", "table", "strip")] == [True, False, True]
    news.append("started")
    assert not polls.is_needless(state, "strip")
    news.clear()
    assert not polls.is_needless(state, "strip")
    draw(["strip"])
    polls.resume_all(state)
    assert not polls.is_needless(state, "strip")
