"""A launch command of vLLM's, with only `disagg` put in front."""

import signal
import urllib.request

import openai
import pytest

from tests.support.models import REAL_MODEL
from tests.support.ports import reserved_port
from tests.support.scripts import health

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_the_real_model_serves_as_the_flags_say(script):
    (script.folder / "config.yaml").write_text("max-model-len: 4k\nno-enable-prefix-caching: true")
    port = reserved_port()
    server = script.start(
        f"vllm serve {REAL_MODEL} --port {port} --config config.yaml --max-model-len 1K "
        "--served-model-name chat --api-key sesame --gpu-memory-utilization 0.9 "
        "--override-generation-config.temperature 0 --max_num_seqs 8 --trust-remote-code "
        "--enable-auto-tool-choice --tool-call-parser hermes --disable-log-requests",
        port,
        CUDA_VISIBLE_DEVICES="",
        VLLM_USE_V1="1",
    )
    health(server)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0) as api:
        assert [(each.id, each.max_model_len) for each in api.models.list()] == [("chat", 1024)]
        for _ in range(2):
            answer = api.chat.completions.create(model="chat", messages=QUESTION, max_tokens=8)
            assert answer.choices[0].message.content == "The capital of France is Paris."
            assert answer.usage.prompt_tokens_details.cached_tokens == 0
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="wrong").models.list()
    scrape = urllib.request.Request(
        f"{server.url}/metrics", None, {"Authorization": "Bearer sesame"}
    )
    with urllib.request.urlopen(scrape) as metrics:
        assert 'vllm:cache_config_info{block_size="16",' in metrics.read().decode()
    assert "no effect  $VLLM_USE_V1" in server.log
    assert "sesame" not in server.log
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait() == 0
