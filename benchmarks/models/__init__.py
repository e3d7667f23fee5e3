import os

# Each model is measured in a fork, which can use the GPU only if no import has asked CUDA itself whether there is one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
