"""Tool calls are read back from what real templates write."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexp.evaluation.tool_calls import calls_in
from support.chat_templates import calling, real_tokenizer, user

WEATHER = (
    "get_weather",
    {"city": 'Zürich, "CH": {a}\nline 2', "days": 3, "hot": True, "at": [1.5, "x"], "o": {"k": None, "b": False}},
)
CLOCK = ("clock.now", {})
DECOY = '<tool_call>{"name": "decoy", "arguments": {}}</tool_call> [TOOL_CALLS]decoy[ARGS]{}'
# Each template, and its stop token after a call.
STOPS = {
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "nemotron_3_nano": "<|im_end|>",
    "glm4moe": "",
    "glm4_7": "",
    "gemma4": "<|tool_response>",
    "mistral_medium_3_5": "<|eos|>",
    "deepseekv4_1_flash": "<\uff5cend▁of▁sentence\uff5c>",
    "deepseekv3": "<\uff5cend▁of▁sentence\uff5c>",
    "deepseekv3_v5": "<\uff5cend▁of▁sentence\uff5c>",
    "olmo3_instruct": "<|eos|>",
    "llama3_1": "<|eot_id|>",
    "gptoss": "<|call|>",
}


def written(name, *calls, **more):
    """What the template writes after its generation prompt, or after the question if it rewrites that prompt."""
    if name.startswith("deepseekv3"):
        calls = [(function, json.dumps(arguments)) for function, arguments in calls]
    tokenizer = real_tokenizer(name)
    prompt = tokenizer.apply_chat_template([user("QUESTION")], add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template([user("QUESTION"), calling(*calls, **more)], tokenize=False)
    turn = whole.removeprefix(prompt).rpartition("QUESTION")[2].rstrip()
    assert turn.endswith(STOPS[name])
    return turn.removesuffix(STOPS[name])


@pytest.mark.parametrize("name", STOPS)
def test_calls_survive_a_round_trip(name):
    for call in (WEATHER, CLOCK):
        assert calls_in(written(name, call)) == [call]
        assert calls_in(written(name, call, reasoning_content=DECOY, thinking=DECOY)) == [call]
    if name not in ("llama3_1", "gptoss"):
        assert calls_in(written(name, WEATHER, CLOCK, content="One moment.")) == [WEATHER, CLOCK]


@pytest.mark.parametrize("name", STOPS)
def test_a_call_that_is_cut_off_is_none(name):
    text = written(name, WEATHER)
    assert [end for end in range(text.rindex("days")) if calls_in(text[:end])] == []


@pytest.mark.parametrize(
    "text",
    [
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}',
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]',
        '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}',
        '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}',
        "<|tool_call_start|>[f(a=1)]<|tool_call_end|>",
    ],
)
def test_other_spellings_that_models_generate(text):
    assert calls_in(text) == [("f", {"a": 1})]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It is sunny.",
        '{"name": "Ada", "age": 36}',
        '{"name": "f", "arguments": {}}',
        '{"name": "f", "description": "a schema", "parameters": {}}',
        '{"name": "f", "parameters": 3}',
        '[{"name": "f", "parameters": {}}]',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {}}</tool_call><tool_call>{"name":',
        "<tool_call>" + '{"a":' * 100_000,
        f"{DECOY}</think>No call is needed.",
        f"<think>{DECOY}",
        "Write to=functions.f in the header.",
    ],
    ids=lambda text: text[:40],
)
def test_what_is_not_a_call(text):
    assert calls_in(text) == []


@given(st.sampled_from(list(STOPS)), st.integers(0, 300), st.integers(0, 20), st.text('{}[]<>"\\:,=a1\0', max_size=3))
def test_a_damaged_call_never_raises(name, at, length, noise):
    text = written(name, WEATHER)
    for function, arguments in calls_in(text[:at] + noise + text[at + length :]):
        assert isinstance(function, str)
        assert isinstance(arguments, dict)
