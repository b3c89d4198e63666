"""Puts an export behind OpenAI's API, with the server of transformers or vLLM."""
