"""`make gpu-cost`: counts what real steps at real sizes ask of a GPU, without one."""
