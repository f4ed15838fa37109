"""transformers' `Trainer` with peft's LoRA, on whatever the program takes for its best device."""

import numpy as np
import torch

from probes.pretrained import WORDS, saved, tiny_llama, tiny_tokenizer
from probes.values import filled, report_values

# isort: split
import peft
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

TOKENS = torch.tensor([[6, 7, 8, 9, 10, 11]])


def sentences(count):
    draws = np.random.default_rng(count)
    words = [draws.integers(4, len(WORDS.split()), 8 - i % 2) for i in range(count)]
    return [{"input_ids": each.tolist()} for each in words]


def adapted(dropout):
    model = AutoModelForCausalLM.from_pretrained(saved("base", tiny_llama(num_hidden_layers=1)))
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=dropout)
    return filled(peft.get_peft_model(model, config))


def trainer_of(model, folder, **options):
    settings = {
        "max_steps": 6,
        "learning_rate": 0.02,
        "warmup_steps": 1,
        "weight_decay": 0.01,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    return Trainer(
        model,
        TrainingArguments(folder, **settings | options),
        transformers.DataCollatorForLanguageModeling(tiny_tokenizer(), mlm=False),
        sentences(8),
        sentences(4),
        compute_metrics=lambda found: {"spread": found.predictions.std()},
    )


def history(trainer):
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_spread")
    rows = trainer.state.log_history
    return {name: torch.tensor([row[name] for row in rows if name in row]) for name in names}


def probe_lora():
    trainer = trainer_of(model := adapted(0.0), "run", train_sampling_strategy="sequential")
    trainer.train()
    yield "history", history(trainer)
    yield "adapter", peft.get_peft_model_state_dict(model)
    trainer.save_model("adapter")
    base = AutoModelForCausalLM.from_pretrained("base")
    merged = peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload()
    yield "merged", AutoModelForCausalLM.from_pretrained(saved("merged", merged))(TOKENS).logits


class Stop(transformers.TrainerCallback):
    def on_save(self, args, state, control, **objects):
        control.should_training_stop = True


def probe_resumed():
    """Shuffled and with dropout, so the random state has to be restored too."""
    options = {"gradient_checkpointing": True, "dataloader_num_workers": 1, "bf16": True}
    options["use_cpu"] = not torch.cuda.is_available()
    (straight := trainer_of(adapted(0.2), "straight", **options)).train()
    (stopped := trainer_of(adapted(0.2), "resumed", **options)).add_callback(Stop())
    stopped.train()
    (resumed := trainer_of(adapted(0.2), "resumed", **options)).train(resume_from_checkpoint=True)
    yield "steps", [each.state.global_step for each in (straight, stopped, resumed)]
    pairs = zip(straight.model.parameters(), resumed.model.parameters())
    yield "same weights", all(torch.equal(*pair) for pair in pairs)
    yield "same losses", torch.equal(history(straight)["loss"], history(resumed)["loss"])


def full_bfloat16():
    options = {"bf16": True, "use_cpu": True, "train_sampling_strategy": "sequential"}
    (trainer := trainer_of(adapted(0.0), "half", gradient_checkpointing=True, **options)).train()
    yield "history", {name: values.bfloat16() for name, values in history(trainer).items()}


if __name__ == "__main__":
    report_values(globals())
