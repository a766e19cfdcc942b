"""The ways in which model families write tool calls."""

from disagg_router.parsers.formats.base import ToolFormat
from disagg_router.parsers.formats.harmony import Harmony
from disagg_router.parsers.formats.json_objects import Hermes, Llama, Mistral, Required
from disagg_router.parsers.formats.sections import DeepSeek, Kimi
from disagg_router.parsers.formats.tagged import Dsml, Glm, MiniMax, QwenXml

# In the order in which templates are searched for their signs.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "harmony": Harmony(),
    "minimax": MiniMax(),
    "dsml": Dsml(),
    "deepseek": DeepSeek(),
    "kimi": Kimi(),
    "glm": Glm(),
    "qwenXml": QwenXml(),
    "hermes": Hermes(),
    "mistral": Mistral(),
    "llama": Llama(),
}
REQUIRED = Required()
