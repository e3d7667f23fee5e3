"""Folders of diffusers, whose text encoders, denoiser and VAE are ONNX files."""
