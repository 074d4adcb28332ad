import pytest

from tests.internals.hf import answer_text, leftover_warnings, prompt_text, without_reasoning

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_a_chat_stands_for_its_last_assistant_message():
    turns = chat(("user", "a"), ("assistant", "b"), ("assistant", "c"), ("tool", "d"))
    assert answer_text(turns, "x") == "c"
    assert answer_text([{"role": "assistant", "tool_calls": [{}]}], "x") == ""


def test_content_in_parts_counts_by_its_text():
    parts = [
        {"type": "text", "text": "a", "image": None},
        {"type": "image", "text": None, "image": "cat.png"},
        {"type": "thinking", "text": "hm"},
        {"type": "output_text", "text": "b"},
    ]
    assert answer_text(chat(("assistant", parts)), "x") == "a\nb"


def test_a_source_shows_the_prompt_and_never_the_closing_answer():
    assert prompt_text(chat(("user", "a")), "x") == "a"
    assert prompt_text(chat(("user", "a"), ("assistant", "b")), "x") == "a"
    turns = chat(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    assert prompt_text(turns, "x") == "system: s\nuser: a\nassistant: b\nuser: c"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n<think>\na\n</think>\n\nb", "b"),
        ("a</think>b", "b"),  # the template opened the block
        ("<think>never ends", ""),
        ("[THINK]a[/THINK] b", "b"),
        ("<think>a</thinking>b</think>c", "c"),
        ("b <think>a</think> c", "b <think>a</think> c"),
        (" b", " b"),
    ],
)
def test_only_a_leading_reasoning_block_is_cut(text, answer):
    assert without_reasoning(text) == answer


@pytest.mark.parametrize(
    ("prediction", "source", "message"),
    [
        (f"{QUESTION} {ANSWER}", QUESTION, "begin with their prompt"),
        ("what is the capital of france ? paris .", QUESTION, "begin with their prompt"),
        ("Answer in one line.", "Answer in one line.", "begin with their prompt"),
        (f"system\nBe kind\nuser\n{QUESTION}\nassistant\nParis", None, "begin with their prompt"),
        (f"{ANSWER}<|im_end|>", None, "hold a template marker that the references lack ('<|im"),
        (f"<pad> {ANSWER}</s>", None, "hold a template marker"),
        (f"{ANSWER}<｜end▁of▁sentence｜>", None, "hold a template marker"),
        (f"assistant\n{ANSWER}", None, "hold a template marker"),
        (f"<think>Hm.</think>{ANSWER}", None, "hold a reasoning block"),
        (f"Hm.</think>{ANSWER}", None, "hold a reasoning block"),
    ],
)
def test_what_is_left_in_a_prediction_is_counted(prediction, source, message):
    found = leftover_warnings([prediction, ANSWER, prediction], [[ANSWER]] * 3, [source] * 3)
    (warning,) = found.values()
    assert warning.startswith(f"2 of 3 predictions {message}")


@pytest.mark.parametrize(
    ("prediction", "reference", "source"),
    [
        (ANSWER, ANSWER, QUESTION),
        ("He go home every day", "He goes home every day.", "He go home every day"),
        ("He go home every day.", "He goes home each day.", "He go home every day"),
        ("Once upon a time, a fox ran.", "Once upon a time, there was a king.", "Once upon a time"),
        ("<think>a</think>b", "<think>c</think>d", None),
        ("<s>old</s> new", "<s>older</s> newer", None),
        ("user\nHello", "user\nHi", None),
        ("If a <b or c|> d, users think", "No.", ""),
        ("", "", " "),
    ],
)
def test_right_predictions_get_no_warning(prediction, reference, source):
    assert leftover_warnings([prediction], [[reference]], [source]) == {}


def test_a_rare_echo_of_the_source_is_no_mistake_of_the_program():
    predictions = [f"{QUESTION} Paris, of course, on the Seine.", *[ANSWER] * 19]
    assert leftover_warnings(predictions, [[ANSWER]] * 20, [QUESTION] * 20) == {}
    assert leftover_warnings([], [], None) == {}
