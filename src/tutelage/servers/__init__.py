"""Talking to vLLM and SGLang servers. No torch."""
