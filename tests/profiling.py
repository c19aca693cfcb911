"""For tests of profiled scripts."""


def graph_break_lines(run):
    return {line.text for item in run.script.lines_to_change for line in item.lines if line.path.endswith("train.py")}
