from disagg_router.protocols.messages import Chat


def encode_chat(tokenizer, messages, **fields):
    text = Chat.model_validate({"messages": messages, **fields}).render(tokenizer)
    return tokenizer.encode_prompt(text, 4096, add_special_tokens=False)
