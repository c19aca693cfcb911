"""Find the settings that rebuild a saved run's network, so that a page can predict it or run it again.

A Run file may come from anyone. Its settings therefore pass the same checks as those that a visitor types.
"""

from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run
from lanework.engine.spec.settings import Settings
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.caffe.selection import parse_stages

from ..present import wording
from ..present.file_names import network_file_name
from ..server import hosting, network_texts
from ..server.gpus import default_steps
from ..server.session import visitor
from ..store import Entry


def settings_of(entry: Entry, **changes: object) -> Settings:
    """Return a run's settings with `changes`, or raise InputError if the visitor cannot rebuild its network."""
    run = entry.load()
    if run.wrapped:
        raise InputError("This run's step is someone's own code, which Lanework cannot rebuild from the Run file.")
    fields = run.settings.model_dump() | {"save_weights": None, "plain_graph": False, "compiled_peers": False}
    if not run.predicted:
        fields |= {"steps": default_steps(), "device": "auto"}
    if entry.recorded and run.settings.data not in hosting.VISITOR_DATASETS:
        fields["data"] = None  # The files are on the machine that recorded it.
    settings = Settings.parse(**(fields | changes))
    if run.network_text is not None and network_file_name(run).endswith(".prototxt"):
        return _with_caffe_text(settings, run, run.network_text)
    if not visitor().is_owner:
        hosting.check_visitors_settings(settings)
    return settings


def python_file(settings: Settings) -> str | None:
    """Return the path of the Python file that building the network would run, if there is one."""
    path = settings.network.rpartition(":")[0]
    return path if path.lower().endswith(".py") else None


def _with_caffe_text(settings: Settings, run: Run, text: str) -> Settings:
    """Point the settings at the prototxt that the Run holds, as its path may be hidden or on another machine."""
    name = network_file_name(run)
    stages = parse_stages(wording.network_name(run.network).partition(":")[2])
    if not visitor().is_owner:
        net = read_net(text, name, stages=stages, input_shape=settings.input_shape)
        hosting.check_visitors_caffe(settings, net, stages)
    path = network_texts.path_for(name, text)
    if not path.exists():
        network_texts.write(path, text)
    return settings.model_copy(update={"network": network_texts.caffe_name(path, stages)})
