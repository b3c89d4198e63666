"""GGUF files: llama.cpp makes them, and they are checked in it against the export."""
