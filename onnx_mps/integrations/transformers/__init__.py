"""Hugging Face folders as transformers models. `folders` and `layouts` work without transformers installed."""
