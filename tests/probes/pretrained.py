"""Loading, running and saving the models of transformers and timm.

Both sides report digests of the files that they save. Files that are equal open on either side.
"""

from pathlib import Path

import torch

from probes.values import digests, filled, numbers, photograph, report_values  # isort: skip

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

WORDS = "[PAD] [UNK] [MASK] [END] user assistant the capital of France is Paris a cat sat on mat ."
CHAT = [{"role": "user", "content": "the capital of France is"}]
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS.split())}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="[PAD]",
        mask_token="[MASK]",
        eos_token="[END]",
        chat_template="{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant",
    )


def tiny_llama(**options):
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS.split()),
        num_key_value_heads=1,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=3,
        **SMALL | options,
    )
    return filled(transformers.LlamaForCausalLM(config))


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def language_model(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    stored = AutoModelForCausalLM.from_pretrained(name)
    yield "stored", [stored.dtype, digests(saved("stored", stored))]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="auto")
    yield "tied", model.lm_head.weight is model.get_input_embeddings().weight
    model.save_pretrained("shards", max_shard_size=model.get_memory_footprint() // 2)
    yield "shards", digests("shards")
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    yield "logits", model(**chat).logits
    yield "greedy", model.generate(**chat, max_new_tokens=6)
    pair = tokenizer(["a cat sat on the", "Paris is"], padding=True, return_tensors="pt")
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
    beams = model.generate(**pair, **options, num_beams=3, no_repeat_ngram_size=2)
    yield "beams", [beams.sequences, beams.sequences_scores]
    options |= {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2}
    samples = []
    for _ in range(2):
        torch.manual_seed(0)
        samples.append(model.generate(**pair, **options))
    yield "scores of sampling", samples[0].scores[0]
    yield "seeded", torch.equal(samples[0].sequences, samples[1].sequences)
    first = samples[0].sequences[:, pair.input_ids.shape[1], None]
    yield "samples are allowed", samples[0].scores[0].gather(1, first).isfinite()
    reply = pipeline("text-generation", name, dtype="float32")
    yield "pipeline", reply(CHAT, max_new_tokens=6, do_sample=False)


def masked_model(name):
    fill = pipeline("fill-mask", name)
    texts = ["the capital of France is [MASK] .", "a [MASK] sat"]
    yield "pipeline", fill(texts, top_k=3, batch_size=2)
    yield "saved", digests(saved("masked", fill.model))
    encoder = transformers.AutoModel.from_pretrained(name, device_map="cpu")
    tokens = fill.tokenizer(texts, padding=True, return_tensors="pt")
    yield "encoded", encoder(**tokens).last_hidden_state
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=30)
    head = model.classifier
    yield "new head", [0.016 < head.weight.std().item() < 0.024, head.bias, model.training]


def image_model(name):
    classify = pipeline("image-classification", name)
    yield "pipeline", classify([photograph(seed) for seed in (0, 1)], top_k=3)
    yield "pixels", dict(classify.image_processor(photograph(), return_tensors="pt"))
    yield "saved", digests(saved("images", classify.model))


def probe_llama():
    yield from language_model(saved("llama", tiny_llama().bfloat16(), tiny_tokenizer()))


def probe_bert():
    config = transformers.BertConfig(vocab_size=len(WORDS.split()), **SMALL)
    model = filled(transformers.BertForMaskedLM(config))
    yield from masked_model(saved("bert", model, tiny_tokenizer()))


def probe_vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, **SMALL)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model = filled(transformers.ViTForImageClassification(config))
    yield from image_model(saved("vit", model, processor))


def probe_safetensors():
    from safetensors import safe_open
    from safetensors.torch import load, load_file, load_model, save, save_file, save_model

    types = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool)
    tensors = {str(dtype): (numbers(3, 4) * 9).to(dtype) for dtype in types}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "row": numbers(3, 4)[1]}
    tensors["clone"] = tensors["scalar"].clone()
    Path("tensors").mkdir()
    save_file(tensors, "tensors/all")
    yield (
        "read",
        [dict(sorted(each.items())) for each in (load_file("tensors/all"), load(save(tensors)))],
    )
    load_file("tensors/all")["row"].zero_()
    with safe_open("tensors/all", "pt") as file:
        yield "slice", [file.get_slice("torch.bfloat16")[1:, :2], file.get_tensor("row")]

    def tied():
        layers = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
        layers[1].weight = layers[0].weight
        return layers

    save_model(filled(tied()), "tensors/tied")
    yield "tied", [*map(list, load_model(model := tied(), "tensors/tied")), model.state_dict()]
    yield "files", digests("tensors")


def full_smollm2():
    yield from language_model("HuggingFaceTB/SmolLM2-135M-Instruct")


def full_bert():
    yield from masked_model("google-bert/bert-base-uncased")


def full_vit():
    yield from image_model("google/vit-base-patch16-224")


def full_resnet():
    import timm

    name = "timm/resnet18.a1_in1k"
    yield from image_model(name)
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    yield "logits", model(steps(photograph())[None])
    timm.models._hub.save_for_hf(model, "resnet", safe_serialization=True)
    yield "saved by timm", digests("resnet")


if __name__ == "__main__":
    report_values(globals())
