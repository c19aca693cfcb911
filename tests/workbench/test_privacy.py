import pytest

from lanework.engine import load_run, save_run
from lanework.engine.runs import folders
from lanework.workbench import privacy, store
from lanework.workbench.reports import RUN_FORMATS


@pytest.fixture(autouse=True)
def hosted(monkeypatch):
    monkeypatch.setenv(privacy.HOSTED_VARIABLE, "1")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/srv/me/net.py:Net", "net.py:Net"),
        ("Cannot write /srv/my home/runs/a.json.gz: No space left.", "Cannot write a.json.gz: No space left."),
        ("Error: x\n  /a/b/net.py, line 3: y = x / 2", "Error: x\n  net.py, line 3: y = x / 2"),
        (r"C:\Users\A B\net.prototxt:deploy", "net.prototxt:deploy"),
        ("~/data/photos/", "photos/"),
        ("../data/x-images,../data/x-labels", "x-images,x-labels"),
        ("layer 'inception/3x3' of hf:org/name, 5 images/s", "layer 'inception/3x3' of hf:org/name, 5 images/s"),
    ],
)
def test_a_path_loses_its_folders(text, shown):
    assert privacy.visible(text) == shown


def test_a_saved_run_is_shown_without_folders_but_keeps_them_on_disk():
    run = store.recorded_run("branchy-depth-1-branches-3-b512")
    network = "/srv/secret/net.py:Net"
    settings = run.settings.model_copy(update={"network": network, "data": "/srv/secret/photos"})
    changes = {"network": network, "settings": settings, "error": "No /srv/secret/photos/a.png"}
    save_run(run.model_copy(update=changes), folders.new_run_path(network))
    (entry,) = store.saved_entries()
    texts = [entry.id, entry.header.model_dump_json(), entry.load().model_dump_json()]
    assert not any("secret" in text for text in (*texts, RUN_FORMATS[".md"].write(entry.load()).decode()))
    store.rename(entry, "mine")
    assert load_run(entry.path).network == network
