"""Chat templates that other tools have by name, and that belong to no one model's tokenizer."""

from weightline.engine.importers.draft import Keys

ALPACA_TASK = "Below is an instruction that describes a task"
ALPACA_REQUEST = "Write a response that appropriately completes the request."


def _template(start: str, turn: str, asking: str) -> str:
    return (
        f"{start}{{% for message in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {asking} }}}}{{% endif %}}"
    )


def llama3(content: str = "message.content") -> str:
    header = r"'<|start_header_id|>' + {} + '<|end_header_id|>\n\n'"
    turn = f"{header.format('message.role')} + {content} + '<|eot_id|>'"
    return _template("{{ bos_token }}", turn, header.format("'assistant'"))


def _by_role(system: str, user: str, assistant: str) -> str:
    """The user's part ends with the words that ask for an answer."""
    turn = (
        f"({system}) if message.role == 'system' else ({user}) if message.role == 'user' "
        f"else ({assistant})"
    )
    return f"{{% for message in messages %}}{{{{ {turn} }}}}{{% endfor %}}"


CHATML = _template(
    "",
    r"'<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n'",
    r"'<|im_start|>assistant\n'",
)
ALPACA = _by_role(
    "message.content",
    r"'### Instruction:\n' + message.content + '\n\n### Response:\n'",
    r"message.content + eos_token + '\n\n'",
)
HUMAN_AND_ASSISTANT = _by_role(
    r"'System: ' + message.content + eos_token + '\n'",
    r"'Human: ' + message.content + eos_token + '\nAssistant:'",
    r"message.content + eos_token + '\n'",
)


def write_out(keys: Keys, key: str, template: str) -> None:
    keys.map(key, "data.chat_template", template, "Written out. It has no tools or reasoning.")
