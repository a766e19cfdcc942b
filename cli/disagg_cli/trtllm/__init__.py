"""Takes over from TensorRT-LLM: its files become a spec, and its commands run our processes."""
