from tests.gpu.lora import (  # noqa: F401
    test_one_graph_serves_any_mix_of_adapters_loaded_after_its_capture,
)
