"""Kernel folders for Hugging Face's `kernels` package."""
