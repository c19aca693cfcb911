"""How texts become rows of tokens, attention masks and labels."""

import pytest
import torch

from lanework.engine import Settings
from lanework.engine.workloads.data.text import byte_vocabulary, text_data

BYTES = byte_vocabulary(260, pad_id=0, prefix_ids=[1], suffix_ids=[2])


def read_rows(tmp_path, content, task="causal", length=8):
    """Return the tokens, mask and labels of every row, in the file's order."""
    path = tmp_path / "my text.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = text_data(Settings(network="test", data=str(path)), task, BYTES, length).train.source
    return rows.take(torch.arange(len(rows)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paragraphs_are_cut_padded_and_masked(tmp_path, encoding):
    tokens, mask, labels = read_rows(tmp_path, "abc\r\n  defg\r\n\r\n\r\nhi\r\n".encode(encoding))
    rows = [[1, *row, 2] for row in BYTES.encode(["abc de", "fg", "hi"])]
    assert tokens.tolist() == [row + [0] * (8 - len(row)) for row in rows]
    assert mask.sum(1).tolist() == [8, 4, 4]
    assert labels[1].tolist() == [-100, *rows[1][1:], *[-100] * 4]


def test_masked_tokens_are_the_only_labels_and_are_the_same_each_time(tmp_path):
    text = "a" * 40 + "\nb"
    tokens, mask, labels = read_rows(tmp_path, text, "masked", 42)
    assert torch.equal(tokens == BYTES.mask_id, labels != -100)
    assert (labels != -100).sum(1).tolist() == [6, 1]
    assert torch.equal(tokens, read_rows(tmp_path, text, "masked", 42)[0])
    assert torch.equal(read_rows(tmp_path, text, "seq2seq", 42)[2] != -100, mask.bool())


def test_a_long_labelled_text_is_one_truncated_row(tmp_path):
    tokens, _, labels = read_rows(tmp_path, "spam\tbuy this now\n\nham\thello\nspam\tnow\n", "text-classifier")
    assert labels.tolist() == [1, 0, 1]
    assert tokens[0].tolist() == [1, *BYTES.encode(["buy th"])[0], 2]


def test_no_held_out_row_of_the_documentation_is_also_trained_on():
    data = text_data(Settings(network="test"), "causal", BYTES, 2048)

    def rows_of(samples):
        return {row.numpy().tobytes() for row in samples.take(torch.arange(len(samples)))[0]}

    assert len(rows_of(data.held_out)) > 100
    assert not rows_of(data.train) & rows_of(data.held_out)
