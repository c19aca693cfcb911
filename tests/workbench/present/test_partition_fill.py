from lanework.workbench.present.charts.timeline import layer_table_payload, measured_panel, timeline_payload
from lanework.workbench.store import recorded_run


def launch_descriptions(partition_sms):
    """Return the tooltips and the table cells for the same launch of 8 large blocks on streams 0 and 1."""
    run = recorded_run("unet-b32")
    run = run.model_copy(update={"device": run.device.model_copy(update={"sm_count": 100, "threads_per_sm": 1024})})
    result = run.result("branch-parallel")
    launch = {"grid": (8, 1, 1), "block": (1024, 1, 1), "registers": None, "shared_bytes": None}
    example = next(kernel for kernel in result.timeline if kernel.operation is not None)
    kernels = tuple(example.model_copy(update=launch | {"lane": lane, "layer": f"layer{lane}"}) for lane in (0, 1))
    result = result.model_copy(update={"timeline": kernels, "partition_sms": partition_sms})
    payload = timeline_payload([measured_panel(run, result)], "key")
    tooltips = [payload["strings"][index] for index in payload["panels"][0]["launch"]]
    (table,) = layer_table_payload(run.model_copy(update={"results": (result,)}))["schedules"]
    cells = [row[-1] for row in sorted(table["rows"])]
    return [[text.partition("fills ")[2] for text in texts] for texts in (tooltips, cells)]


def test_a_partitioned_kernel_fills_a_share_of_its_own_partition():
    assert launch_descriptions((80, 20)) == [["10% of its partition", "40% of its partition"]] * 2


def test_any_other_kernel_fills_a_share_of_the_gpu():
    assert launch_descriptions(None) == [["8% of the GPU"] * 2, ["8%"] * 2]
