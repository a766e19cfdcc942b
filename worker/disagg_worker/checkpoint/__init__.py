"""Reading a checkpoint: its config.json and its safetensors files."""
