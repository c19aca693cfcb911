"""Device checks for GPUs that are not at hand, with PyTorch's and NVML's answers faked."""

import os
from types import SimpleNamespace

import pynvml
import pytest
import torch

from lanework.engine import InputError
from lanework.engine.device import nvml_devices
from lanework.engine.device.hardware import choose_device, describe_device, device_notes

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


def fake(monkeypatch, module, **answers):
    for name, answer in answers.items():
        monkeypatch.setattr(module, name, answer if callable(answer) else lambda *_, answer=answer: answer)


def not_found(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


def fake_gpu(monkeypatch, capability, built):
    properties = SimpleNamespace(
        name="Card", total_memory=2**34, multi_processor_count=40, max_threads_per_multi_processor=1024
    )
    fake(monkeypatch, torch.cuda, is_available=True, device_count=1, set_device=None, get_arch_list=built)
    fake(
        monkeypatch,
        torch.cuda,
        get_device_capability=capability,
        get_device_name="Card",
        get_device_properties=properties,
    )


@pytest.mark.parametrize(
    ("capability", "built", "precision"),
    [((7, 5), CUDA_13, "fp32"), ((8, 9), CUDA_13, "bf16"), ((13, 0), CUDA_13, "bf16"), ((9, 0), CUDA_12_6, "bf16")],
)
def test_a_gpu_that_the_build_supports_is_accepted(monkeypatch, capability, built, precision):
    fake_gpu(monkeypatch, capability, built)
    assert describe_device(choose_device("auto", precision)).compute_capability == capability


@pytest.mark.parametrize(
    ("capability", "built", "precision", "advice"),
    [
        ((6, 1), CUDA_13, "fp32", "no kernels for the Card .* 6.1.* an older CUDA"),
        ((7, 0), CUDA_13, "fp32", "an older CUDA"),
        ((12, 0), CUDA_12_6, "fp32", "a newer CUDA"),
        ((7, 5), CUDA_13, "bf16", "bf16 needs compute capability 8.0.* Use --precision fp16"),
    ],
)
def test_an_unsupported_gpu_is_refused_with_advice(monkeypatch, capability, built, precision, advice):
    fake_gpu(monkeypatch, capability, built)
    with pytest.raises(InputError, match=advice):
        choose_device("auto", precision)
    assert choose_device("cpu", precision).type == "cpu"


@pytest.mark.parametrize(
    ("built_for", "driver_cuda", "visible", "advice"),
    [
        (None, 13000, None, "built without CUDA. Install a CUDA build"),
        ("13.0", 12020, None, "supports CUDA up to 12.2, and this PyTorch needs CUDA 13.0. Update the driver"),
        ("12.8", 12020, "", "CUDA_VISIBLE_DEVICES='' hides it"),
        ("12.8", 12020, None, "CUDA does not start"),
    ],
)
def test_a_gpu_that_only_nvml_sees_is_explained(monkeypatch, built_for, driver_cuda, visible, advice):
    fake(monkeypatch, torch.cuda, is_available=False)
    fake(monkeypatch, pynvml, nvmlInit=None, nvmlShutdown=None, nvmlDeviceGetCount=1, nvmlDeviceGetHandleByIndex=0)
    fake(monkeypatch, pynvml, nvmlDeviceGetName="RTX 3060", nvmlSystemGetDriverVersion="535.1")
    fake(monkeypatch, pynvml, nvmlSystemGetCudaDriverVersion=driver_cuda)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match=f"RTX 3060 cannot be used: .*{advice}"):
        choose_device("cuda")
    assert advice in device_notes("auto", choose_device("auto"))[0]
    assert not device_notes("cpu", choose_device("cpu"))
    fake(monkeypatch, pynvml, nvmlInit=not_found)
    assert not device_notes("auto", choose_device("auto"))


@pytest.mark.parametrize("uuid", ["slice", "MIG-slice", "card"])
def test_a_mig_slice_is_found_by_its_own_uuid_or_by_that_of_its_gpu(monkeypatch, uuid):
    fake(
        monkeypatch,
        pynvml,
        nvmlDeviceGetHandleByUUID=lambda uuid: {"GPU-card": "card", "MIG-slice": "this slice"}.get(uuid) or not_found(),
        nvmlDeviceGetDeviceHandleFromMigDeviceHandle="card",
        nvmlDeviceGetMaxMigDeviceCount=7,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda _, index: (
            {0: "other slice", 3: "this slice"}.get(index) or not_found()
        ),
        nvmlDeviceGetComputeRunningProcesses=lambda mig: [
            SimpleNamespace(pid=os.getpid() if mig == "this slice" else 0)
        ],
    )
    assert nvml_devices.find(uuid) == nvml_devices.NvmlHandle("this slice", "card")
