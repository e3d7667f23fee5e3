"""The accelerator of this process: CUDA, mps, or else the virtual mps device, which importing this installs."""

import torch

from onnx_mps.testing import install_virtual_mps

ACCELERATOR = "cuda" if torch.cuda.is_available() else "mps"

COUNTS = None if ACCELERATOR == "cuda" or torch.backends.mps.is_available() else install_virtual_mps()
