from types import SimpleNamespace

from streamlit.runtime.state import SessionState

from lanework.workbench.server import polls


def test_polls_are_skipped_until_there_is_news_or_the_page_changes(monkeypatch):
    state, news = {}, []
    monkeypatch.setattr(polls.st, "session_state", state)
    monkeypatch.setattr(polls.ThreadState, "get", lambda: SimpleNamespace(fragment_id="strip"))

    assert not polls.is_needless(SessionState(), "strip")
    polls.skip_while(lambda: not news)
    assert [polls.is_needless(state, name) for name in ("strip", "table", "strip")] == [True, False, True]
    news.append("started")
    assert not polls.is_needless(state, "strip")
    news.clear()
    assert not polls.is_needless(state, "strip")
    polls.skip_while(lambda: not news)
    polls.resume_all()
    assert not polls.is_needless(state, "strip")
