import sys

from streamlit.testing.v1 import AppTest

from lanework.engine import Settings
from lanework.workbench.present.live_view import live_html
from lanework.workbench.privacy import HOSTED_VARIABLE
from lanework.workbench.views import progress

PAGE = "from lanework.workbench.views import profile_script; profile_script.show()"


def test_the_page_starts_a_script_but_not_for_visitors(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Streamlit replaces it.
    started = []
    monkeypatch.setattr(
        progress, "start", lambda settings, **more: started.append((settings.network, settings.fuse, more))
    )
    (script := tmp_path / "train.py").touch()
    app = AppTest.from_string(PAGE, default_timeout=60).run()
    app.text_input(key="script-line").set_value(f"{script} --name 'a b'")
    app.toggle(key="script-fuse").set_value(True)
    app.button(key="profile-button").click().run()
    assert started == [(str(script), True, {"go_and_watch": True, "script_arguments": ("--name", "a b")})]
    assert app.session_state["kept"]["script-line"].endswith("'a b'")
    monkeypatch.setenv(HOSTED_VARIABLE, "1")
    app.button(key="profile-button").click().run()
    assert len(started) == 1 and not app.text_input and "runs no scripts" in app.info[0].value


def test_a_script_in_progress_does_not_show_the_sidebars_batch():
    pages = [live_html(Settings(network="train.py"), None, None, {}, {}, script=script) for script in (True, False)]
    assert ["batch 32" in html for html in pages] == [False, True]
