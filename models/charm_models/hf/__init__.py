"""Hugging Face's hub and file formats."""
