"""verl's SFT trainer, which has the actor's settings under other names."""

from nemo_rl_mg.commands.convert import features, verl_trainer
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import Values
from nemo_rl_mg.commands.convert.verl_trainer import ACTOR, MODEL, OPTIMIZER

# Those that differ from the RL trainer's.
DEFAULTS = {
    "data.train_batch_size": 256,
    "trainer.n_gpus_per_node": 1,
    "trainer.total_epochs": 4,
    f"{OPTIMIZER}.lr": 1e-3,
    f"{ACTOR}.use_dynamic_bsz": True,
    f"{ACTOR}.ppo_max_token_len_per_gpu": 8192,
}


def is_sft(settings: Values) -> bool:
    return any(key.startswith(("model.", "optim.", "engine.")) for key in settings)


def rename(source: Source, engine: str) -> None:
    names = {
        "model": MODEL,
        "optim": OPTIMIZER,
        "engine": verl_trainer.engine_section(engine),
        "checkpoint": f"{ACTOR}.checkpoint",
        "data.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
        "data.max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
        "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    }
    source.rename(names, DEFAULTS)


def translate(source: Source, steps: int | None) -> None:
    features.sft(source, longest_row=source.count("data.max_length"))
    source.carry("data.messages_key", "data.prompt_column")
    source.carry("trainer.seed", "train.seed")
    if source.text("data.truncation") == "error":
        source.set("data.long_prompts", "refuse")
    else:
        source.notes.append("verl cuts a long row. Here it is dropped.")
    for key in ("trainer.test_freq", "trainer.save_freq"):
        if source.peek(key) == "after_each_epoch":
            source.given[key] = steps or features.NEVER
            source.notes.append(f"Epochs are not counted, so {key}=after_each_epoch stands for the end of the run.")
    if source.peek("data.val_files"):
        every = source.number("trainer.test_freq")
        source.carry("data.val_files", "data.validation")
        source.set("validation.every", every if every > 0 else steps or features.NEVER, "trainer.test_freq")
