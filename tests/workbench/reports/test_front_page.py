import io
import re
import zipfile
from html import unescape

import pytest

from lanework.workbench.present.file_names import file_stem
from lanework.workbench.present.front_page import front_page_html
from lanework.workbench.present.summary import summarize
from lanework.workbench.reports.archive import zip_archive
from tests.run_kinds import EAGER, KINDS, PARALLEL, SOUND, changed


def text_of(run):
    return " ".join(unescape(re.sub(r"<script.*?</script>|<[^>]+>", " ", front_page_html(run), flags=re.S)).split())


@pytest.mark.parametrize("kind", KINDS)
def test_page_one_has_the_question_the_answer_the_cause_the_hardware_and_the_maker(kind):
    run = KINDS[kind]
    summary, text = summarize(run), text_of(run)
    for part in (summary.question, summary.verdict, summary.cause, run.device.name, "written by Lanework"):
        assert part in text


@pytest.mark.parametrize("kind", ["disturbed", "cancelled", "check failed", "failed at once"])
def test_a_run_that_cannot_be_trusted_has_a_caveat_in_place_of_key_figures(kind):
    html = front_page_html(KINDS[kind])
    assert "lw-front-caveats" in html and "lw-key-figures" not in html


def test_only_a_schedule_on_the_page_gets_a_caveat_there():
    splitting = changed(PARALLEL, schedule="pipelined", same_maths=False, maths_note="BatchNorm sees fragments")
    losing, winning = (changed(splitting, step_ms=factor * PARALLEL.step_ms) for factor in (2, 0.5))
    assert "BatchNorm" not in text_of(changed(SOUND, results=(*SOUND.results, losing)))
    assert "pipelined changes the result" in text_of(changed(SOUND, results=(*SOUND.results, winning)))


def test_the_key_figures_compare_with_what_the_reader_has_today():
    assert f"{EAGER.step_ms / PARALLEL.step_ms:.3g}× the speed of plain PyTorch" in text_of(SOUND)
    assert f"{2.0 / PARALLEL.step_ms:.2f}× the speed of the script" in text_of(KINDS["script"])


def test_files_are_named_with_the_batch_and_the_date_and_none_replaces_another():
    stem = file_stem(SOUND)
    assert stem == "branchy-depth-1-branches-3-batch-512-2026-12-26"
    archive = zipfile.ZipFile(io.BytesIO(zip_archive([(stem, b"one"), (stem, b"two")], ".json.gz")))
    contents = {name: archive.read(name) for name in archive.namelist()}
    assert contents == {f"{stem}.json.gz": b"one", f"{stem}-2.json.gz": b"two"}
