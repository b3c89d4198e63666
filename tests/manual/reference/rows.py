"""docs/reference/rows.md: the shapes of rows, with the names that the readers' tables hold."""

from manual.reference.markdown import table
from weightline.ml.data.chat import columns, marks, messages, preferences
from weightline.ml.data.chat.reading import ROWS_THAT_SHOW_THE_SHAPE
from weightline.ml.objectives import OBJECTIVES

_PAGE = """\
<!-- Generated from tests/manual/reference/rows.py and the readers' tables by `make reference`. -->

# Row shapes

[Prepare your rows](../rows.md) shows how to use these. A file's first {first_rows} rows decide its
shape.

## Columns

{needs}

Each column plays a part, and is recognized by any of these names, in upper or lower case. For
another name, write `data.columns: {{PART: NAME}}`. That also works for `text` and `label`, but not for
`history`, `reasoning` or `template_kwargs`.

{parts}

| columns | are read as |
| --- | --- |
| `prompt`, `completion` | plain text if both are strings, unless the row has `system` or the recipe [asks for turns](recipe.md#data). Of lists of messages, only the completion is trained |
| `instruction`, `input`, `output` | two turns, with `input` after a blank line. `history` holds earlier pairs |
| `text` | one text without a template, trained whole |
| `chosen`, `rejected` | two answers to any prompt above. Without one, their shared start is the prompt |
| `label` or `kto_tag` | a verdict on the answer, or on the last of `messages` |

A true label is {true}. A false one is {false}.
A row with any other label is dropped. In `grpo`, the rewards also get the answer as `solution`.

## Messages

A message has `role` and `content`, or `from` and `value`. A table's cell may hold messages as JSON.

{roles}

| these forms are also read | conversations | pairs |
| --- | --- | --- |
| OpenAI, Mistral, Together, Fireworks | `tool_calls` or `function_call` | `input`, `preferred_output`, `non_preferred_output` |
| OpenAI Responses | items in `input` and `output`, with `instructions` | |
| Anthropic | `text`, `thinking`, `tool_use` and `tool_result` blocks | |
| Gemini, Vertex AI | `contents`, `parts`, `functionCall`, `functionResponse` | two scored `completions` |
| Bedrock | `toolConfig`, `toolUse`, `toolResult`, `reasoningContent` | two `candidates` with `preferenceLabel` |
| Cohere | `tool_plan`, `tool_results` | |
| ShareGPT, LLaMA-Factory | `function_call` and `observation` turns | `chosen_messages`, `rejected_messages` |
| ms-swift | `tool_call` and `tool_response` turns | `rejected_response`, against the row's own answer |
| Axolotl | `train`, `train_detail` | `chosen_response`, `rejected_response` |

Reasoning may be in `reasoning_content`, `reasoning`, `thinking`, `thought`, `reasoning_details`,
`thinking_blocks` or `<think>` tags. Parquet and Arrow lose the order of keys and some nulls, so
store `arguments` and `tools` as JSON text if those matter.

## Marks

A mark says that something is not to be learnt. To mark it, set {switches} to false, or set
{weights} to 0. Any other weight counts as 1.

| where the mark is | effect |
| --- | --- |
| on an assistant's turn | The turn is only context. |
| on part of a turn | The row is dropped. |
| in a column | The row is left out, and does not count against `data.max_dropped`. |

These are not marks:

- A `label` of `0` or `no`, or a false `kto_tag`, since it may name a class. The row is trained on,
  with a warning. To leave such rows out, rename the column to `train`.
- `label` in `kto` and `grpo`, and any column that `data.columns` names or a reward needs.
- The text `false` in a column that also has other values, such as `half-true`.

## Templates

`chat_template: default` is ChatML if the tokenizer has ChatML's tokens. Otherwise it writes `User:`
and `Assistant:` turns, and ends each answer with EOS.

| if the template | then |
| --- | --- |
| rewrites earlier turns, as Qwen3's does | A row becomes several sequences, which cost more tokens. |
| ends a turn with no token | An EOS is added. |
| opens a thought in its prompt | An answer without reasoning is trained to close it at once. |
| shows reasoning only with `enable_thinking` or `thinking` | That variable is turned on for rows with reasoning, unless you set it. |
| takes one call in a turn, as Llama 3.1's does | Each call becomes a turn. |
| lists no tools, as DeepSeek V3's does | The model sees only the calls, so describe the tools in the system prompt. |
| calls `strftime_now` | The date is 1 January 2025. |

If a message spells out a special token, such as `<|im_end|>`, that is trained as ordinary
characters. Servers and `weightline chat` do read it as the token. In training, only these mean the
token:

- `<think>` and `</think>` in an answer;
- a tag such as `<tool_call>`, if the tokenizer does not call it special;
- any token in `data.system_prompt`, or in a row of plain text.

A conversation has only the BOS that its template writes. Plain text gets an EOS, and a BOS if the
tokenizer uses one. The export stops on every token that ends a turn or a call in the data.

## Counts

| metric of `dataset` | counts |
| --- | --- |
| `rows`, `dropped_rows` | usable rows, and all others |
| `truncated_rows` | rows that lost trained tokens to `train.max_length` |
| `duplicate_rows` | repeated rows, which are kept |
| `overlapping_rows` | held-out rows whose prompt is also trained on |
| `rows_in_several_sequences` | rows that the template split |
| `train_examples`, `validation_examples` | sequences, after mixing and packing |
| `validation_rows` | held-out rows |
| `train_desirable_rows`, `train_undesirable_rows` | each kind in `kto`; also for `validation` |
| `tokens`, `train_tokens`, `validation_tokens` | tokens, trained or not |

In pretraining, `details.tokens_encoded_by_node` in the manifest has each node's tokens.
`details.held_out_copies` counts those that were left out for repeating the held-out text.
"""  # noqa: E501 - A row of a table can't be broken.


def page() -> str:
    needs = [[f"`{name}`", each.rows.needs] for name, each in OBJECTIVES.items() if each.rows]
    roles = [[f"`{role}`", _either(names)] for role, names in messages.ROLES.items()]
    return _PAGE.format(
        first_rows=ROWS_THAT_SHOW_THE_SHAPE,
        needs=table(["objective", "needs"], needs),
        parts=table(["part", "names"], [[f"`{p}`", _either(n)] for p, n in _parts().items()]),
        roles=table(["role", "names, with or without underscores"], roles),
        true=_either(marks.TRUE),
        false=_either(marks.FALSE),
        switches=_either(marks.SWITCHES),
        weights=_either(marks.WEIGHTS),
    )


def _parts():
    parts = {}
    for names in (*columns.ASKING, *columns.ANSWERING, *columns.TALKING):
        for name, part in names.items():
            parts.setdefault(part, []).append(name)
    return parts | preferences.SIDES | columns.BESIDE


def _either(names):
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}" if others else last
