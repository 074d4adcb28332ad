import random

import numpy as np
import pytest
import torch
import transformers as hf

from tests import trainers
from tests.trainers import (
    END,
    PROMPTS,
    SOURCES,
    bart,
    batches_seen,
    gpt2,
    llama,
    one_at_a_time,
    t5,
    tokenizer,
)
from torchbertscore import BERTScoreWarning
from torchbertscore.hf import generate


@pytest.mark.parametrize(
    ("make", "prompts"), [(llama, PROMPTS), (gpt2, SOURCES), (t5, SOURCES), (bart, SOURCES)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"repetition_penalty": 3.0},
        {"max_new_tokens": None, "max_length": 12},
        {"no_repeat_ngram_size": 2},
        {"max_new_tokens": None, "max_length": 12, "num_beams": 2},
        {"min_length": 10, "max_new_tokens": 12},
    ],
    ids=str,
)
def test_answers_equal_those_generated_one_at_a_time(make, prompts, options):
    model = make().train()
    found = generate(model, tokenizer(), prompts, batch_size=4, **{"max_new_tokens": 6} | options)
    assert found == one_at_a_time(model, prompts, **options) and len(set(found)) > 2


def test_a_real_chat_model_answers_texts_and_chats_as_it_does_alone():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name).float()
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    rendered = words.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    expected = []
    for text in ("One, two,", rendered):
        ids = words(text, return_tensors="pt")
        output = model.generate(**ids, max_new_tokens=10)[0, ids.input_ids.shape[1] :]
        expected.append(words.decode(output, skip_special_tokens=True))
    words.eos_token, model.generation_config.eos_token_id = "<|endoftext|>", 0  # as in a base model
    assert generate(model, words, ["One, two,", chat], max_new_tokens=10) == expected
    assert expected[1] == "The capital of France is Paris."


def test_the_templates_end_of_turn_stops_an_answer():
    model, words = llama(), tokenizer()
    found = generate(model, words, PROMPTS, max_new_tokens=20)
    assert found == one_at_a_time(model, max_new_tokens=20)
    assert found != one_at_a_time(model, max_new_tokens=20, eos_token_id=1)
    # Where that end is plain text, the answer is cut at it.
    word = max(found, key=len).split()[2]
    words.chat_template = trainers.TEMPLATE.replace(
        "<end>", "{{ '<end>' if m.role == 'user' else '" + word + "' }}"
    )
    whole = one_at_a_time(model, max_new_tokens=20, eos_token_id=1)
    assert generate(model, words, PROMPTS, max_new_tokens=20) == [w.split(word)[0] for w in whole]


def test_it_is_greedy_unless_told_otherwise():
    model, words = llama(), tokenizer()
    greedy, beams = one_at_a_time(model), one_at_a_time(model, num_beams=3)
    model.generation_config.update(do_sample=True, num_beams=2, num_return_sequences=2)
    assert generate(model, words, PROMPTS, max_new_tokens=6) == greedy
    assert generate(model, words, PROMPTS, max_new_tokens=6, do_sample=True) != greedy
    unset = {"do_sample": None, "num_beams": None}  # as from a config file
    assert generate(model, words, PROMPTS, max_new_tokens=6, **unset) == greedy
    config = hf.GenerationConfig(num_beams=3, max_new_tokens=6)
    assert generate(model, words, PROMPTS, generation_config=config) == beams != greedy


def test_each_call_draws_new_samples_and_leaves_the_random_stream_alone():
    model, words = llama(), tokenizer()

    def two_calls(seed):
        torch.manual_seed(seed)
        state = torch.get_rng_state()
        found = [generate(model, words, PROMPTS, max_new_tokens=6, do_sample=True) for _ in "ab"]
        assert torch.equal(state, torch.get_rng_state())
        return found

    first, other, again = two_calls(1), two_calls(2), two_calls(1)
    assert len(set(map(tuple, first + other))) == 4 and again == first


def test_a_config_resets_the_models_values_as_in_transformers():
    model, words = llama(), tokenizer()
    plain = one_at_a_time(model, SOURCES)
    model.generation_config.repetition_penalty = 50.0
    config = hf.GenerationConfig(max_new_tokens=6, repetition_penalty=1.0)
    expected = one_at_a_time(model, SOURCES, generation_config=config)
    assert generate(model, words, SOURCES, generation_config=config) == expected == plain
    assert generate(model, words, SOURCES, max_new_tokens=6) != plain


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_the_models_max_length_holds_and_without_one_there_are_1024_tokens():
    endless = {"suppress_tokens": [0, 1, *range(END, END + 4)]}
    assert len(generate(gpt2(n_positions=2000), tokenizer(), "the", **endless)[0].split()) == 1024
    for model in (gpt2(), t5()):
        model.generation_config.max_length = 12
        expected = one_at_a_time(model, SOURCES, max_new_tokens=None, **endless)
        assert generate(model, tokenizer(), SOURCES, **endless) == expected
        assert max(len(answer.split()) for answer in expected) == 11


def test_prompts_share_a_batch_although_the_context_leaves_each_another_room():
    model, texts = gpt2(n_positions=32), ["the a river", "bridge"]
    seen = batches_seen(model)
    recite = trainers.reciting([[*trainers.encode(f"{text} north"), 1] for text in texts])
    assert generate(model, tokenizer(), texts, logits_processor=recite) == ["north", "north"]
    assert len(seen) == 1


def tiny(name, **options):
    torch.manual_seed(0)
    ids = {"vocab_size": END + 4, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    kind = getattr(hf, f"{name}ForCausalLM")
    return kind(kind.config_class(**{"hidden_size": 32, "num_hidden_layers": 3} | ids | options))


def recurrent_gemma():
    pytest.importorskip("transformers", "5", reason="4.46 itself fails to generate with it")
    sizes = {"lru_width": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return tiny("RecurrentGemma", tie_word_embeddings=False, **sizes)


def gemma4():
    pytest.importorskip("transformers.models.gemma4")
    sizes = {"intermediate_size": 32, "head_dim": 8, "global_head_dim": 16}  # its layers differ
    sizes |= {"vocab_size_per_layer_input": END + 4, "hidden_size_per_layer_input": 4}
    return tiny("Gemma4", tie_word_embeddings=False, **sizes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bart(hf.BartForCausalLM),
        lambda: tiny("Rwkv"),
        lambda: tiny("Bloom", initializer_range=0.5),
        lambda: tiny("Mamba", initializer_range=0.5),
        recurrent_gemma,
        gemma4,
    ],
    ids=["bart", "rwkv", "bloom", "mamba", "recurrent gemma", "gemma 4"],
)
def test_families_that_padding_might_disturb_answer_as_they_do_alone(make):
    found = generate(make(), tokenizer(), SOURCES, max_new_tokens=6)
    # RecurrentGemma carries its state from one call into the next, so each prompt gets a new model.
    assert found == [one_at_a_time(make(), [text])[0] for text in SOURCES] and len(set(found)) > 2


def test_beams_within_a_total_length_are_searched_once():
    model = llama()
    seen = batches_seen(model)
    generate(model, tokenizer(), SOURCES, max_length=12, num_beams=2)
    assert sum(map(len, seen)) == len(SOURCES)


def test_assisted_decoding_gets_one_prompt_at_a_time():
    model = llama()
    found = generate(model, tokenizer(), SOURCES, max_new_tokens=6, prompt_lookup_num_tokens=2)
    assert found == one_at_a_time(model, SOURCES)


def test_a_long_prompt_does_not_change_the_positions_of_a_short_one():
    """With LongRoPE, a batch's last position chooses the frequencies for all of its rows."""
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    sizes = {"num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.5}
    model = tiny("Phi3", rope_scaling=rope, original_max_position_embeddings=16, **sizes)
    prompts = [*SOURCES, "river " * 20]
    assert generate(model, tokenizer(), prompts, max_new_tokens=6) == one_at_a_time(model, prompts)


def test_what_generating_leaves_in_modules_is_put_back():
    model = llama()
    model.model.offsets = None  # as Qwen2-VL keeps them, and uses them in the next training step
    model.model.register_buffer("load", torch.zeros(2))  # as a mixture of experts counts

    def remember(module, *_):
        module.offsets, module.cache = torch.ones(1), object()
        module.load += 1

    model.model.register_forward_hook(remember)
    generate(model, tokenizer(), PROMPTS, max_new_tokens=2)
    assert model.model.offsets is None and not hasattr(model.model, "cache")
    assert model.model.load.tolist() == [0, 0]


def test_a_model_that_rescales_its_weights_to_generate_trains_on_as_before():
    ids = torch.tensor([[2, 3, 4]])
    model, twin = (tiny("Rwkv", rescale_every=1).train() for _ in range(2))
    generate(model, tokenizer(), SOURCES, max_new_tokens=2)
    assert torch.equal(model(ids).logits, twin(ids).logits)


def test_rows_need_no_answer_and_may_come_as_one_batch():
    model, words = llama(), tokenizer()
    expected = one_at_a_time(model)
    for prompts in (
        trainers.ROWS,
        [{"messages": prompt} for prompt in PROMPTS],
        {"prompt": PROMPTS},
        trainers.pad(trainers.chat_dataset()),
        trainers.Stream(trainers.ROWS),
    ):
        assert generate(model, words, prompts, max_new_tokens=6) == expected


def test_a_tokenizers_closing_token_is_kept_from_a_decoder():
    from tokenizers.processors import TemplateProcessing

    model, words = llama(), tokenizer()
    words.backend_tokenizer.post_processor = TemplateProcessing("$A </s>", None, [("</s>", 1)])
    assert generate(model, words, SOURCES, max_new_tokens=6) == one_at_a_time(model, SOURCES)


def test_the_default_limit_warns_and_the_context_is_never_overrun():
    model = gpt2(n_positions=8)
    with pytest.warns(BERTScoreWarning, match="11 of 11 answers.*max_new_tokens"):
        found = generate(model, tokenizer(), SOURCES, suppress_tokens=[0, 1, *range(END, END + 4)])
    assert {len(f"{s} {answer}".split()) for s, answer in zip(SOURCES, found, strict=True)} == {8}


def test_batches_go_by_length_and_are_halved_when_memory_runs_out(capsys):
    model = llama()
    expected = one_at_a_time(model)
    seen = batches_seen(model, largest=3)
    assert generate(model, tokenizer(), PROMPTS, max_new_tokens=6, progress=True) == expected
    lengths = [int(row.sum()) for mask in seen for row in mask]
    assert lengths == sorted(lengths, reverse=True) and list(map(len, seen)) == [2] * 5 + [1]
    assert "Generating" in capsys.readouterr().err
    batches_seen(model, largest=0)
    with pytest.raises(torch.OutOfMemoryError, match="Lower max_new_tokens"):
        generate(model, tokenizer(), PROMPTS)


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(fails):
    model, words = llama(use_cache=False).train(), tokenizer()
    model.gradient_checkpointing_enable()
    model.model.layers[0].eval()
    words(SOURCES, padding=True, truncation=True, max_length=3)

    def state():
        return (
            [(m.training, getattr(m, "gradient_checkpointing", None)) for m in model.modules()],
            (model.config.to_dict(), model.generation_config.to_dict()),
            (words.backend_tokenizer.to_str(), words.padding_side, words.special_tokens_map),
            (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),  # noqa: NPY002
        )

    widths = []
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: widths.append(y.shape[1]))
    before = state()
    if fails:
        with pytest.raises(ValueError, match="temperature"):
            generate(model, words, PROMPTS, do_sample=True, temperature=0.0)
    else:
        generate(model, words, PROMPTS, max_new_tokens=4, do_sample=True)
        assert widths == [max(len(s.split()) for s in SOURCES) + 3, 1, 1, 1]  # with a cache
    assert state() == before and torch.is_grad_enabled()


def test_it_finds_the_model_inside_wrappers():
    model = llama()
    wrapped = torch.compile(torch.nn.DataParallel(torch.compile(model)))
    assert generate(wrapped, tokenizer(), PROMPTS, max_new_tokens=6) == one_at_a_time(model)


@pytest.mark.stacks
@pytest.mark.parametrize("kind", ["lora", "prompt", "prefix", "seq2seq"])
def test_a_peft_model_answers_with_its_adapter(kind):
    import peft

    make, prompts = (t5, SOURCES) if kind == "seq2seq" else (llama, PROMPTS)
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "seq2seq": peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False),
    }[kind]
    model = peft.get_peft_model(make(), config)
    found = generate(model, tokenizer(), prompts, max_new_tokens=6)
    assert found == one_at_a_time(model, prompts) != one_at_a_time(make(), prompts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ["a", None]}, r"prompts\[1\] is None"),
        ({"prompts": {"prompt": "a"}}, "put a single row in a list"),
        ({"prompts": [""]}, r"prompts\[0\] is empty"),
        ({"prompts": torch.ones(2, 3).long()}, "padding is unknown"),
        ({"prompts": [PROMPTS[0] + trainers.ANSWERS[0]]}, "would see the answer"),
        ({"prompts": ["a " * 2048]}, "2048 tokens.*the model's 2048 positions"),
        ({"max_length": 3}, "max_length=3; pass max_new_tokens"),
        ({"max_new_token": 3}, "did you mean 'max_new_tokens'"),
        ({"num_return_sequences": 2}, "repeat the prompt"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"model": torch.nn.Linear(1, 1)}, "Linear, which cannot generate"),
        ({"tokenizer": "gpt2"}, "the tokenizer is of type str"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(**{"model": llama(), "tokenizer": tokenizer(), "prompts": PROMPTS} | arguments)


def test_a_chat_needs_a_template_and_no_prompts_give_no_answers():
    words = tokenizer()
    words.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        generate(llama(), words, PROMPTS)
    assert generate(llama(), words, []) == []
