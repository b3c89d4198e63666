"""The real `openai` client, against the real server of transformers in a thread."""

import contextlib
import json
import socket
import threading

import httpx
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from support.tokenizers import save_tokenizer
from weightline.job.events import Reporter
from weightline.ml.data.chat.example import Example
from weightline.ml.data.chat.template import default_template
from weightline.ml.evaluate.generation import generate_all
from weightline.ml.evaluate.prompts import Prompts
from weightline.ml.evaluate.replies import read_reply
from weightline.ml.serving.transformers_server import Server

CONTEXT = 400
ASKED = [{"role": "user", "content": "Who paints the boat?"}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Zoë"}}</tool_call>'


class Quiet(Reporter):
    def __init__(self):
        pass

    advance = progress = lambda *_: None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    template = default_template("", "</s>", chatml=False)
    folder = save_tokenizer(tmp_path_factory.mktemp("served"), chat_template=template)
    (folder / "chat.json").write_text('{"conversational": true, "system_prompt": "Be brief."}')
    return folder


@pytest.fixture(scope="module")
def model(folder):
    torch.manual_seed(0)
    size = len(AutoTokenizer.from_pretrained(folder))
    config = GPT2Config(
        vocab_size=size,
        n_positions=CONTEXT,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.1,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.update(do_sample=True, repetition_penalty=1.9, no_repeat_ngram_size=1)
    return model


@pytest.fixture(scope="module")
def client(model, folder):
    server, ready = Server(model, folder, "bot", False), threading.Event()
    server.on_ready = ready.set
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        assert ready.wait(60)
        yield openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def saying(model, folder, text):
    """Makes the model write this, and gives the prompts that it then gets."""
    tokenizer, prompts = AutoTokenizer.from_pretrained(folder), []
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]

    def force(_, __, inputs, output):
        if inputs["input_ids"].shape[1] > 1:
            prompts.append(tokenizer.decode(inputs["input_ids"][0]))
            force.left = iter(ids)
        output.logits[:, -1, next(force.left)] = 1e4

    with model.register_forward_hook(force, with_kwargs=True):
        yield prompts


def both_ways(client, messages=ASKED, **options):
    """The whole answer, after checking that its stream adds up to it."""
    options |= {"model": "bot", "messages": messages, "temperature": 0}
    whole = client.chat.completions.create(**options).choices[0]
    pieces = [each.choices[0] for each in client.chat.completions.create(stream=True, **options)]
    for field in ("content", "reasoning_content"):
        streamed = "".join(getattr(each.delta, field, None) or "" for each in pieces)
        assert streamed == (getattr(whole.message, field, None) or "")
    calls = [call.function.model_dump() for each in pieces for call in each.delta.tool_calls or ()]
    assert calls == [call.function.model_dump() for call in whole.message.tool_calls or ()]
    assert pieces[-1].finish_reason == whole.finish_reason
    return whole


def test_at_temperature_0_it_answers_as_an_evaluation_does(client, model, folder):
    prompts = Prompts.of_model(folder)
    ids = prompts.ids(prompts.text(Example(ASKED, ())))
    ((tokens, _),) = generate_all(model, [ids], 12, prompts.stop_ids(), None, Quiet())
    assert len(set(tokens)) < len(tokens)  # The model's own settings would forbid that.

    answer = both_ways(client, max_tokens=12)

    assert answer.message.content == read_reply(prompts.vocabulary.decode(tokens)).text
    assert answer.finish_reason == "length"
    assert [each.id for each in client.models.list()] == ["bot"]


def test_calls_and_reasoning_are_set_apart_and_can_be_sent_back(client, model, folder):
    with saying(model, folder, f"<think>\nHm.\n</think>\nI'll look.\n{CALL}") as prompts:
        answer = both_ways(client, tools=[TOOL])
        (call,) = answer.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
        both_ways(client, [*ASKED, answer.message, result], tools=[TOOL], max_tokens=1)

    assert (answer.message.content, answer.message.reasoning_content) == ("I'll look.", "Hm.")
    assert json.loads(call.function.arguments) == {"city": "Zoë"}
    assert answer.finish_reason == "tool_calls"
    assert all(text in prompts[-1] for text in ("Be brief.", "I'll look.", CALL, "Rain."))


@pytest.mark.parametrize(
    ("written", "options", "content"),
    [
        (CALL[:30], {"tools": [TOOL]}, CALL[:30]),
        (CALL, {"tools": [TOOL], "tool_choice": "none"}, CALL),
        ("Zoë sells <b>nets. END of it", {"stop": "END"}, "Zoë sells <b>nets."),
        ("1 <2 and EN", {"stop": ["END"]}, "1 <2 and EN"),
    ],
)
def test_what_is_no_call_stays_text(client, model, folder, written, options, content):
    with saying(model, folder, written):
        answer = both_ways(client, **options)
    assert (answer.message.content, answer.finish_reason) == (content, "stop")


def test_a_text_is_continued_up_to_the_end_of_the_context(client, model, folder):
    options = {"model": "bot", "temperature": 0, "prompt": "~" * (CONTEXT - 3)}
    with saying(model, folder, " boats and nets ~~~"):
        whole = client.completions.create(**options)
        pieces = [
            each.choices[0].text for each in client.completions.create(stream=True, **options)
        ]
    assert (whole.usage.total_tokens, whole.choices[0].finish_reason) == (CONTEXT, "length")
    assert "".join(pieces) == whole.choices[0].text and whole.choices[0].text.startswith(" boat")
    with pytest.raises(openai.BadRequestError, match=f"at most {CONTEXT}"):
        client.completions.create(model="bot", prompt="~" * CONTEXT)


def test_a_temperature_counts_whatever_the_model_prefers(client, model, monkeypatch):
    monkeypatch.setattr(model.generation_config, "do_sample", False)
    options = {"model": "bot", "prompt": "The", "temperature": 2, "max_tokens": 6}
    texts = [client.completions.create(seed=n, **options).choices[0].text for n in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("changes", "headers", "status", "message"),
    [
        ({"model": "other"}, {}, 404, "Ask for bot"),
        ({"generation_config": "{}"}, {}, 400, "generation_config is not served"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, {}, 400, "no variable"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, {}, 400, "only parts of type"),
        ({"messages": [{"role": "user", "content": ""}]}, {}, 400, "is empty"),
        ({"messages": "Hi"}, {}, 400, "messages: "),
        ({"n": 2}, {}, 400, "n can only be 1"),
        ({}, {"Origin": "null"}, 403, "Web pages"),
        ({}, {"Sec-Fetch-Site": "cross-site"}, 403, "Web pages"),
        ({}, {"Host": "localhost.example"}, 403, "only as 127.0.0.1"),
        ({}, {"Content-Type": "text/plain"}, 415, "application/json"),
    ],
)
def test_a_request_for_anything_else_is_refused(client, changes, headers, status, message):
    body = {"model": "bot", "messages": ASKED, "max_tokens": 1} | changes
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        client.post("/chat/completions", body=body, cast_to=object, options={"headers": headers})
    assert refusal.value.status_code == status


def test_the_other_routes_of_transformers_are_closed(client):
    with httpx.Client(verify=False) as web:
        for path in ("/load_model", "/reset", "/v1/responses", "/v1/audio/transcriptions"):
            answer = web.post(str(client.base_url.copy_with(path=path)), json={"model": "bot"})
            assert answer.status_code == 404 and "is not served" in answer.text
