import pytest
import torch

from lanework.engine import InputError, Settings
from lanework.engine.workloads.data.text import byte_vocabulary, text_data

BYTES = byte_vocabulary(260, padding=0, opening=[1], closing=[2])


def read(tmp_path, content, task="causal", length=8, classes=2):
    path = tmp_path / "my text.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = text_data(Settings(network="test", data=str(path)), task, BYTES, length, classes).train.whole
    return rows.take(torch.arange(len(rows)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paragraphs_are_cut_padded_and_masked(tmp_path, encoding):
    tokens, mask, labels = read(tmp_path, "abc\r\n  defg\r\n\r\n\r\nhi\r\n".encode(encoding))
    rows = [[1, *row, 2] for row in BYTES.encode(["abc de", "fg", "hi"])]
    assert tokens.tolist() == [row + [0] * (8 - len(row)) for row in rows]
    assert mask.sum(1).tolist() == [8, 4, 4] and labels[1].tolist() == [-100, *rows[1][1:], *[-100] * 4]


def test_hidden_tokens_are_the_only_labels_and_are_the_same_each_time(tmp_path):
    tokens, mask, labels = read(tmp_path, "a" * 40 + "\nb", "masked", 42)
    assert torch.equal(tokens == BYTES.hidden, labels != -100) and (labels != -100).sum(1).tolist() == [6, 1]
    assert torch.equal(tokens, read(tmp_path, "a" * 40 + "\nb", "masked", 42)[0])
    assert torch.equal(read(tmp_path, "a" * 40 + "\nb", "seq2seq", 42)[2] != -100, mask.bool())


def test_a_classifier_s_labels(tmp_path):
    assert read(tmp_path, "spam\tbuy\n\nham\thello\nspam\tnow\n", "text-classifier")[2].tolist() == [1, 0, 1]
    assert read(tmp_path, "2\tbuy\n10\thello\n", "text-classifier", classes=11)[2].tolist() == [2, 10]
    assert read(tmp_path, "a\nb\nc\nd", "text-classifier")[2].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no text"),
        ("déjà vu".encode("cp1252"), "Save it as UTF-8"),
        ("buy\t1\nhello\t0\nnow\t1", "3 labels, such as 'now'"),
        ("1\tbuy\n0\thello\nnow", "but not 'now'"),
    ],
)
def test_text_that_cannot_be_used(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, "text-classifier")


def test_no_row_of_the_documentation_is_a_copy_of_a_paragraph_that_is_held_out():
    data = text_data(Settings(network="test"), "causal", BYTES, 2048)
    train, held_out = (
        {row.numpy().tobytes() for row in part.take(torch.arange(len(part)))[0]} for part in (data.train, data.held_out)
    )
    assert len(held_out) > 100 and not train & held_out
