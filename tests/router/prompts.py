from disagg_router.processing.input_processor import chat_text
from disagg_router.protocols.messages import Chat


def encode_chat(tokenizer, messages, **fields):
    text = chat_text(Chat.model_validate({"messages": messages, **fields}), tokenizer)
    return tokenizer.encode_prompt(text, 4096, add_special_tokens=False)
