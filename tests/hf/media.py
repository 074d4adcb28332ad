"""Trainers for speech and pictures, and transformers' own answers to one row at a time."""

import numpy as np
import torch
import transformers as hf
from PIL import Image

from tests import trainers
from tests.trainers import END, LABELS, SOURCES, encode

WHISPER, SMOLVLM = "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4, "initializer_range": 0.5}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def picture(seed, size=8):
    pixels = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.NEAREST)


def stack(rows):
    """As recipes for speech and captions collate."""
    labels = [torch.as_tensor(row["labels"]) for row in rows]
    batch = {
        k: torch.stack([torch.as_tensor(r[k]) for r in rows]) for k in rows[0] if k != "labels"
    }
    return batch | {"labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}


def feature_trainer(folder, model, processor, rows, **options):
    arguments = trainers.arguments(folder, **{"generation_max_length": None} | options)
    return hf.Seq2SeqTrainer(model, arguments, stack, rows, rows, processor)


def captioner():
    torch.manual_seed(0)
    decoder = trainers.gpt2(add_cross_attention=True, is_decoder=True)
    model = hf.VisionEncoderDecoderModel(
        encoder=hf.ViTModel(hf.ViTConfig(**VISION)), decoder=decoder
    )
    for config in (model.config, model.generation_config):
        config.decoder_start_token_id, config.pad_token_id = 1, 0
    return model


def caption_row(index):
    pixels = np.random.default_rng(index).normal(size=(3, 8, 8)).astype(np.float32)
    return {"pixel_values": pixels, "labels": [1, *encode(LABELS[index]), 1], "file": "a.png"}


def from_features(model, words, rows, name, **options):
    outputs = (model.eval().generate(torch.as_tensor(row[name])[None], **options) for row in rows)
    return [words.decode(ids[0], skip_special_tokens=True) for ids in outputs]


def whisper():
    processor = hf.AutoProcessor.from_pretrained(WHISPER)
    return hf.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER), processor


def tiny_whisper():
    """Random and small, with the real tokenizer and settings. It hears one second."""
    torch.manual_seed(0)
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    sizes |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "max_source_positions": 50}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig.from_pretrained(WHISPER, **sizes))
    model.generation_config = hf.GenerationConfig.from_pretrained(WHISPER)
    model.generation_config.suppress_tokens += list(range(50364, 51865))  # it would give timestamps
    extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    return model, hf.WhisperProcessor(extractor, hf.AutoTokenizer.from_pretrained(WHISPER))


def speech_rows(processor, languages):
    rows = []
    for index, language in enumerate(languages):
        time = np.arange(16000) / 16000
        sound = np.sin(2 * np.pi * 220 * (index + 1) * time) * np.sin(np.pi * (index + 1) * time)
        processor.tokenizer.set_prefix_tokens(language=language, task=language and "transcribe")
        features = processor.feature_extractor(sound, sampling_rate=16000).input_features[0]
        labels = processor.tokenizer.encode(LABELS[index])
        rows.append({"input_features": features, "labels": labels})
    return rows


def smolvlm():
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    return hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM).float(), processor


def tiny_llava():
    words = trainers.tokenizer()
    words.add_tokens(["<image>"], special_tokens=True)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    processor = hf.LlavaProcessor(
        images, words, 4, "default", TEMPLATE, num_additional_image_tokens=1
    )
    text = trainers.llama(vocab_size=END + 5).config
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=text,
        image_token_index=END + 4,
        vision_feature_layer=-1,
    )
    model = hf.LlavaForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.linear_2.weight)
    model.generation_config.suppress_tokens = [END + 4]
    return model, processor


def picture_rows(counts):
    """TRL's format, with so many images in each row."""
    return [
        {
            "prompt": [{"role": "user", "content": SOURCES[index]}],
            "completion": [{"role": "assistant", "content": LABELS[index]}],
            "images": [picture(10 * index + k) for k in range(count)],
        }
        for index, count in enumerate(counts)
    ]


def inline(row):
    """The row's prompt as a chat that holds its images."""
    parts = [{"type": "image", "image": image} for image in row["images"]]
    parts.append({"type": "text", "text": row["prompt"][0]["content"]})
    return [{"role": "user", "content": parts}]


def from_pictures(model, processor, rows, **options):
    answers = []
    for row in rows:
        inputs = processor.apply_chat_template(
            inline(row),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = model.eval().generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(ids, skip_special_tokens=True))
    return answers
