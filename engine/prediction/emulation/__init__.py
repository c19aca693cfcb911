"""Lets a step dispatch the operators that it would on an H200, on a machine that has no GPU.

    the step's Python
      │  devices.py         "cuda" means the CPU, whose tensors stand in for the GPU's
      │  autocast.py        CUDA's casts, in place of the CPU's
      │  kernel_choice.py   what PyTorch chooses on CUDA: cuDNN's BatchNorm and RNNs, fused attention and dropout
      │  (autograd, and then the ordinary recorder)
      │  dispatch.py        returns tensors with the layouts of layouts.py, and computes nothing...
      ▼  values.py          ...unless Python reads a value, such as whether a mask hides any token

Fake CUDA tensors would not do. Their backward pass needs a driver, and a CPU build of PyTorch never chooses cuDNN.
"""
