"""A class without a browser: signing in, names, links, restarts and the lecturer's download."""

import csv
import io
import socket
import stat
import sys
import zipfile
from pathlib import PureWindowsPath

import pytest
from markdown_it import MarkdownIt
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from lanework.engine import InputError, save_run
from lanework.engine.runs import folders
from lanework.workbench.present.puzzles import PUZZLE_TEXTS
from lanework.workbench.privacy import HOSTED_VARIABLE
from lanework.workbench.reports.csv_table import as_csv
from lanework.workbench.server import drafts, private_files, solved_puzzles, student_names, uploads
from lanework.workbench.server import roster as roster_module
from lanework.workbench.server.access import SIGN_IN_HEADER, Visitor, digest
from lanework.workbench.server.class_archive import class_archive, folder_name
from lanework.workbench.server.class_guard import guard_shared_server
from lanework.workbench.server.class_work import work_of
from lanework.workbench.server.job_board import board
from lanework.workbench.server.ports import LOOPBACK, listen
from lanework.workbench.server.roster import Roster, roster
from lanework.workbench.views.display import plain
from tests.hostile import MARKUP, hostile_run


@pytest.fixture(autouse=True)
def hosted(home, monkeypatch):
    monkeypatch.setenv(HOSTED_VARIABLE, "1")
    private_files.protect_data_folder()


def browser(token=None):
    """A client of the guard, in front of an app that answers with the name of whoever is signed in."""

    async def report_name(scope, receive, send):
        visitor = roster().visitor_of(dict(scope["headers"])[SIGN_IN_HEADER.encode()].decode())
        await PlainTextResponse(roster().name_of(visitor.id) if visitor else "newcomer")(scope, receive, send)

    client = TestClient(guard_shared_server(report_name))
    if token:
        client.get("/", params={"token": token})
    return client


def sign_in_id(client):
    return digest(client.cookies[roster().cookie_name])


def joined(name):
    client = browser(roster().class_token)
    roster().join(sign_in_id(client), name)
    return client


def who(*clients):
    responses = [client.get("/") for client in clients]
    return [response.text if response.status_code == 200 else response.status_code for response in responses]


def test_the_sign_in_page_takes_a_token_or_a_whole_link():
    joined("Ada")
    token = roster().students()[0].token
    refusal = browser().get("/runs", params={"a": '"><b>', "token": token[:-1]})
    assert refusal.status_code == 401 and "not valid" in refusal.text and '"><b>' not in refusal.text
    for typed in (f" {token}\n", f"https://gpu.example.org/prefix/learn?large=True&token={token}#top "):
        assert who(browser(typed)) == ["Ada"]
    lecturer = browser(roster().lecturer_token)
    assert browser(token).get("/", headers={SIGN_IN_HEADER: sign_in_id(lecturer)}).text == "Ada"


def test_links_and_sign_ins_survive_a_restart_in_private_files(home):
    ada, lecturer, class_token = joined("Ada"), browser(roster().lecturer_token), roster().class_token
    roster_module._roster_of.cache_clear()
    assert who(ada, lecturer, browser(class_token), browser()) == ["Ada", "Lecturer", "newcomer", 401]
    ada.get("/", params={"token": class_token})
    roster().join(sign_in_id(ada), "Ada's second tab")
    assert who(ada) == ["Ada"] and len(roster().students()) == 1
    if sys.platform != "win32":
        assert {stat.S_IMODE(path.stat().st_mode) for path in home.rglob("*") if path.is_file()} == {0o600}
        (home / "access" / "class.json").chmod(0o644)
        assert Roster().class_token != class_token


def test_a_replaced_link_signs_out_exactly_those_who_used_it(monkeypatch):
    ada, bo, newcomer = joined("Ada"), joined("Bo"), browser(roster().class_token)
    lecturer, lectern = browser(roster().lecturer_token), browser(roster().lecturer_token)
    old_tokens = [roster().class_token, roster().lecturer_token, roster().students()[0].token]
    roster().replace_class_token()
    roster().replace_lecturer_token(kept_sign_in_id=sign_in_id(lecturer))
    roster().replace_student_token(roster().students()[0].id)
    assert who(ada, bo, newcomer, lecturer, lectern) == [401, "Bo", 401, "Lecturer", 401]
    assert who(*map(browser, [*old_tokens, roster().students()[0].token])) == [401, 401, 401, "Ada"]
    roster().replace_all_tokens()
    assert who(bo, lecturer) == [401, 401]
    monkeypatch.setenv("LANEWORK_TOKEN", "chosen")
    with pytest.raises(InputError, match="LANEWORK_TOKEN chooses"):
        roster().replace_all_tokens()


def test_a_cookie_is_worthless_after_signing_out_or_in_again():
    lecturer, copy = browser(roster().lecturer_token), browser()
    copy.cookies = lecturer.cookies
    joined("Ada")
    lecturer.get("/", params={"token": roster().students()[0].token})
    assert who(lecturer, copy) == ["Ada", 401]
    roster().sign_out(sign_in_id(lecturer))
    roster_module._roster_of.cache_clear()
    assert who(lecturer) == [401]


@pytest.mark.parametrize(
    ("typed", "name"),
    [(" Ada \t Lovelace\n", "Ada Lovelace"), ("Zoe\u0308", "Zoë"), ("a\u202eb\x00", "ab"), ("علی\u200cمحمد",) * 2],
)
def test_a_name_is_tidied(typed, name):
    assert student_names.checked(typed, []) == name


@pytest.mark.parametrize("typed", ["", " \u200b", "..", "x" * 61, "LECTURER", "bo", "\uff22o ", "B\u200do"])
def test_a_name_that_tells_no_one_apart_is_refused(typed):
    with pytest.raises(InputError):
        student_names.checked(typed, ["Bo"])


def test_a_folders_name_is_valid_everywhere_and_keeps_any_script():
    names = ["../../etc", "CON", "nul.txt", "C:\\a*b?", "a. ", "𠮷" * 60, "李明", "प्रिया"]
    folder_names = [folder_name(name, 7) for name in names]
    assert folder_names[:5] == ["etc-07", "CON-07", "nul-txt-07", "C-a-b-07", "a-07"]
    assert len(folder_names[5].encode()) < 255 and folder_names[6:] == ["李明-07", "प्रिया-07"]


@pytest.mark.parametrize(("text", "cell"), [("=1", "'=1"), (" @a", "' @a"), ("a;=1", "a;'=1"), ("A-B; c", "A-B; c")])
def test_no_cell_is_a_formula_whichever_the_separator(text, cell):
    assert as_csv([{"name": text}], ["name"]).decode().splitlines()[1] == cell


def test_the_archive_has_each_students_own_work_and_no_token(home):
    for name in ("=a/b", "=a:b", "Zoë"):
        joined(name)
    first, _, zoe = (Visitor(student.id, manages_all=False) for student in roster().students())
    run = hostile_run().model_copy(update={"network_text": 'source: "/data/lmdb"'})
    good, damaged, deleted = (folders.new_run_path(name) for name in ("good", "damaged", "deleted"))
    save_run(run, good)
    damaged.write_bytes(b"no Run")
    for path in (good, damaged, deleted):
        board().register_upload(path, run.settings, first)
    board().register_deletion(board().tickets()[-1].id, first)
    drafts.save(drafts.Draft(language="Caffe prototxt", name="../net.prototxt", text="mine", id="1"), zoe)
    puzzle = next(iter(PUZZLE_TEXTS))
    for plan in ("0_1", "1_0"):
        solved_puzzles.record(zoe.id, puzzle, plan)

    with zipfile.ZipFile(io.BytesIO(class_archive(work_of(roster().students())))) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}

    def table(name):
        return list(csv.DictReader(files[name].decode("utf-8-sig").splitlines()))

    assert [(row["student"], row["folder"], row["runs"], bool(row[puzzle])) for row in table("students.csv")] == [
        ("'=a/b", "a-b-01", "2", False),
        ("'=a:b", "a-b-02", "0", False),
        ("Zoë", "Zoë-03", "0", True),
    ]
    readable, unreadable = table("runs.csv")
    assert (readable["title"], readable["origin"], unreadable["status"]) == (
        f"'{MARKUP}",
        "uploaded",
        "cannot be opened",
    )
    assert files[readable["file"].replace(".json.gz", ".prototxt")] == b'source: "/data/lmdb"'
    assert [row["plan"] for row in table("Zoë-03/puzzles.csv")] == ["0_1"]
    assert [content for name, content in files.items() if name.startswith("Zoë-03/drafts/")] == [b"mine"]
    assert not any(".." in PureWindowsPath(name).parts for name in files)
    for secret in (home.parent.name, *(student.token for student in roster().students())):
        assert not any(secret.encode() in content for content in files.values())


def test_an_upload_is_kept_for_its_visitor_alone():
    upload = uploads.Upload("1", "a\nb.json", b"\n\x00\xff")
    uploads.save("ada", "trace file", upload)
    assert [uploads.load(visitor_id, "trace file") for visitor_id in ("ada", "bo")] == [upload, None]
    uploads.save("ada", "trace file", None)
    assert uploads.load("ada", "trace file") is None


def test_text_that_streamlit_would_link_or_redraw_is_shown_as_code():
    html = MarkdownIt().render(plain("*a* www.a.org`` <b>http://b -> me@c.org :streamlit: 09:41:48"))
    assert html == (
        "<p>*a* <code>www.a.org``</code> <code>&lt;b&gt;http://b</code> <code>-&gt;</code> <code>me@c.org</code> "
        "<code>:streamlit:</code> 09:41:48</p>\n"
    )


def test_a_class_gets_its_last_port_again_if_that_is_free():
    with socket.create_server((LOOPBACK, 0)) as busy:
        port = busy.getsockname()[1]
        with listen(LOOPBACK, None, preferred=port) as other:
            assert other.getsockname()[1] != port
    with listen(LOOPBACK, None, preferred=port) as again:
        assert again.getsockname()[1] == port
