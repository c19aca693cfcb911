"""Parsing and validating a prototxt: its syntaxes, its error messages, and fuzzing."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lanework.engine import InputError
from lanework.engine.runs.input_files import decode
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.caffe.rules import RULES
from lanework.engine.workloads.caffe.text_format import LineError, parse
from lanework.sample_nets import EXAMPLE_PROTOTXT

EXAMPLE = EXAMPLE_PROTOTXT.read_text()
OLD_SYNTAX = """
layers { name: "d" type: DATA top: "x" top: "y" data_param { source: "db" batch_size: 8 crop_size: 12 } }
layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" blobs_lr: 1 blobs_lr: 2 weight_decay: 1
         convolution_param { num_output: 4 kernel_size: 3 } }
layers { name: "r" type: RELU bottom: "c" top: "c" }
layers { name: "f" type: INNER_PRODUCT bottom: "c" top: "f" inner_product_param { num_output: 10 } }
layers { name: "l" type: SOFTMAX_LOSS bottom: "f" bottom: "y" }
"""


def summary(net):
    nodes = [(node.name, node.line, node.spec, node.parameters) for node in net.nodes]
    return nodes, net.shapes, net.notes, net.warnings


@pytest.mark.parametrize(
    "content",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.encode("utf-16-be"),
        EXAMPLE.replace("\n", "\r\n").encode(),
        EXAMPLE.replace("\n", "\r").encode(),
        EXAMPLE.replace(" ", "\t").encode(),
        EXAMPLE.replace(" ", "\xa0").encode(),
        EXAMPLE.replace('"', "'").encode(),
        EXAMPLE.replace("\n", ' # café } "\n').encode("cp1252"),
        EXAMPLE.replace(" {", ": <").replace("}", ">;").encode(),
    ],
    ids=range(10),
)
def test_encoding_whitespace_and_punctuation_do_not_change_the_network(content):
    assert summary(read_net(decode(content), "t")) == summary(read_net(EXAMPLE, "t"))


def test_the_old_layers_syntax_is_read():
    net = read_net(OLD_SYNTAX, "t")
    assert [node.kind for node in net.nodes] == ["Convolution", "ReLU", "InnerProduct", "SoftmaxWithLoss"]
    assert [parameter.lr_mult for parameter in net.nodes[0].parameters] == [1, 2]
    assert (net.blob_shapes["c"], net.parameter_count) == ((8, 4, 10, 10), 112 + 4010)


def test_the_input_shape_comes_from_the_data_or_is_asked_for():
    text = OLD_SYNTAX.replace("crop_size: 12", "")
    assert read_net(text, "t", data_shape=lambda: (1, 9, 9)).blob_shapes["x"] == (8, 1, 9, 9)
    assert read_net(OLD_SYNTAX, "t", data_shape=lambda: (1, 28, 28)).blob_shapes["x"] == (8, 1, 12, 12)
    with pytest.raises(InputError, match=r"line 2: .*Give an input shape"):
        read_net(text, "t")


def test_phases_and_stages_select_the_layers():
    extra = """layer { name: "test" type: "Python" bottom: "join" top: "join" include { phase: TEST } }
        layer { name: "deep" type: "TanH" bottom: "join" top: "join" include { stage: "deep" } }
        layer { name: "flat" type: "TanH" bottom: "join" top: "join" exclude { stage: "deep" } }
        layer { name: "pool" """
    text = EXAMPLE.replace('layer { name: "pool" ', extra)
    chosen = [
        {node.name for node in read_net(text, "t", stages=stages).nodes} & {"test", "deep", "flat"}
        for stages in ([], ["deep"])
    ]
    assert chosen == [{"flat"}, {"deep"}]
    with pytest.raises(InputError, match="no stage 'wide'"):
        read_net(text, "t", stages=["wide"])


def test_an_unknown_setting_gets_a_warning():
    warnings = read_net(EXAMPLE.replace("pad: 2", "pad: 2 padding: 3"), "t").warnings
    assert "Warning: line 13: the unknown setting 'padding' is ignored." in warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXAMPLE + OLD_SYNTAX, "mixes 'layer' .* with the old 'layers'"),
        (EXAMPLE.replace('"Concat"', '"LSTM"'), "line 14: layer 'join' has the unsupported type 'LSTM'"),
        (EXAMPLE.replace('bottom: "wide"', 'bottom: "wid"'), "line 14: .*reads 'wid'"),
        (EXAMPLE.replace("pad: 2", "pad: 1"), "line 14: .*differ only on axis 1"),
        (EXAMPLE.replace("pad: 2", "pad: two"), "line 13: pad must be a number"),
        (EXAMPLE.replace("stride: 2", "stride: 0"), "line 7: stride must be a whole number from 1"),
        (EXAMPLE.replace("num_output: 10", "num_output: 2000000000"), "line 18: .*exceeds the limit"),
        (EXAMPLE.replace("dim: 32", "dim: 100000"), "line 3: .*exceeds the limit"),
        (EXAMPLE.rstrip()[:-1], "line 20: this '{' is never closed"),
        ('name: "oops', "line 1: a quote is not closed"),
        ("a {" * 100, "limit of 32 levels"),
        ("layer {}" * 20_001, "the limit is 20,000"),
        (" " * 2**23 + "x", "limit of 8 MiB"),
        ('net: "train.prototxt" base_lr: 0.01', "solver file"),
        ("", "has no layer"),
        (decode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"), "not a text file"),
        (OLD_SYNTAX.splitlines()[1] + OLD_SYNTAX, "line 2: two layers write the blob 'x' .* line 1"),
        (EXAMPLE[: EXAMPLE.index('layer { name: "scores"')], "A per-pixel loss is not supported"),
    ],
    ids=range(18),
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_net(text, "t")


@pytest.mark.parametrize(
    ("right", "wrong", "hint"),
    [
        ("Convolution", "Convolutoin", "mean 'Convolution'"),
        ("Input", "Inptu", "mean 'Input'"),
        ("bottom", "botom", "mean 'bottom'"),
        ("num_output", "num_ouput", "mean 'num_output'"),
        ("num_output", "filters", "num_output is missing"),
        ("stride", "strdie", "mean 'stride'"),
        ("kernel_size", "kernel", "mean 'kernel_size'"),
        ("top", "tpo", "mean 'top'"),
        ("top", "output", "names 0 tops"),
        ("type", "tyep", "mean 'type'"),
        ("dim", "dims", "mean 'dim'"),
        ("layer", "layr", "mean 'layer'"),
        ("layer", "layers", "mixes"),
        ("pooling_param", "pool_param", "mean 'pooling_param'"),
        ("MAX", "MAXX", "one of MAX"),
        ('bottom:\n"narrow"', 'bottom:\n"narow"', "writes 'narrow'"),
        ('top:\n"wide"', 'top:\n"narrow"', "two layers write"),
        ('"stem"', "\u201cstem\u201d", "curly"),
    ],
)
def test_an_error_holds_the_line_and_the_word_of_the_typo(right, wrong, hint):
    text = EXAMPLE.partition("\n")[2].replace(" ", "\n")  # One word per line makes the line exact.
    line = text[: text.index(right) + len(right)].count("\n") + 1
    with pytest.raises(LineError, match=f"^t, line {line}: .*{hint}") as caught:
        read_net(text.replace(right, wrong, 1), "t")
    assert caught.value.line == line and caught.value.word in wrong.splitlines()[-1]


def test_a_setting_outside_its_block_is_refused():
    with pytest.raises(LineError, match="line 13: 'pad' belongs inside convolution_param"):
        read_net(EXAMPLE.replace("pad: 2 }", "} pad: 2"), "t")


def test_unused_layers_and_settings_get_warnings():
    extra = """layer { name: "box" type: "InnerProduct" bottom: "pool" top: "box"
                      inner_product_param { num_output: 4 } dropout_param { dropout_ratio: 0.1 } }"""
    assert read_net(EXAMPLE + extra, "t").warnings == (
        "Warning: line 21: no loss depends on layer 'box', so it does not run.",
        "Warning: line 22: dropout_param is ignored in a layer of this type.",
    )


def reads_or_refuses(text):
    try:
        net = read_net(text, "fuzz.prototxt")
    except InputError as error:
        assert str(error).startswith("fuzz.prototxt")
    else:
        assert net.nodes and all(size > 0 for shape in net.shapes for size in shape)


@given(st.text(st.sampled_from("layer{}<>[]:\"'\\#\n 1,é\0")) | st.binary().map(decode))
def test_fuzz_characters(text):
    reads_or_refuses(text)


SETTINGS = [
    "axis",
    "num_axes",
    "end_axis",
    "dim",
    "group",
    "slice_point",
    "coeff",
    "loss_weight",
    "top",
    "bottom",
    "kernel_h",
    "dilation",
    "num_output",
]
BLOCKS = [
    f"{name}_param"
    for name in [
        "scale",
        "bias",
        "reshape",
        "flatten",
        "slice",
        "concat",
        "eltwise",
        "inner_product",
        "input",
    ]
]
VALUES = [
    "0",
    "1",
    "-1",
    "-7",
    "3",
    "1e9",
    "1e999",
    "nan",
    "0.5",
    "true",
    '""',
    '"stem"',
    '"data"',
    "{ }",
    "[1, 2, 3]",
]
EDITS = st.one_of(
    st.sampled_from(["", *VALUES, *(f'"{kind}"' for kind in RULES)]),
    st.builds("{}: {}".format, st.sampled_from(SETTINGS), st.sampled_from(VALUES)),
    st.builds("{} {{ {}: {} }}".format, st.sampled_from(BLOCKS), st.sampled_from(SETTINGS), st.sampled_from(VALUES)),
)


@settings(max_examples=1500)
@given(st.sampled_from([EXAMPLE, OLD_SYNTAX]), st.lists(st.tuples(st.integers(0, 999), EDITS), min_size=1, max_size=3))
def test_fuzz_edits_to_valid_files(text, edits):
    """Each edit replaces a value or inserts a setting after one, so most results are still valid syntax."""
    for position, edit in edits:
        values = list(re.finditer(r'(?<=: )("[^"]*"|[\w.-]+)', text))
        start, end = values[position % len(values)].span()
        text = f"{text[:end]} {edit}{text[end:]}" if ":" in edit else text[:start] + edit + text[end:]
    reads_or_refuses(text)


@given(st.text(st.characters(exclude_characters="\r\n")))
def test_any_string_survives_quoting(value):
    quoted = value.replace("\\", "\\\\").replace('"', '\\"')
    assert parse(f'name: "{quoted}"')[0].value == value
