"""What NeMo-RL and verl both have, under different keys."""

from typing import Any

from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import as_number

NEVER = 1_000_000  # steps


def fully_sharded(source: Source, tensor: int = 1, context: int = 1, expert: int = 1) -> None:
    source.set_all("parallel", tensor=tensor, context=context, expert=expert)
    if tensor == 1:
        source.set("parallel.fully_sharded", True)
    else:
        source.notes.append(
            "The source shards the weights over all devices, which here does not go with tensor parallelism. Only the "
            "optimizer's state is sharded. `nemo-rl-mg plan` says whether that fits, and which layouts would."
        )


def lora(source: Source, key: str, off: Any) -> None:
    """`key` turns it on."""
    source.refuse(key, "LoRA's adapters differ here, so convert without it, and then set model.lora", off)


def critic(source: Source, key: str) -> None:
    """`key` asks for GAE."""
    source.refuse(key, "only GRPO converts, so convert without a critic, and then set algorithm.name=ppo", "grpo")


def betas(source: Source, key: str) -> None:
    pair = source.get(key)
    if not (isinstance(pair, list) and len(pair) == 2):
        return source.refuse(key, "it must be two numbers")
    for name, value in zip(("beta1", "beta2"), pair, strict=True):
        source.set(f"optimizer.{name}", as_number(value), key)
    return None


def note_torch_decay(source: Source) -> None:
    if source.ours.get("optimizer.weight_decay"):
        source.notes.append("Weight decay leaves out norms and biases here, which PyTorch's AdamW decays too.")


def updates(source: Source, key: str, prompts: int, units_per_prompt: int = 1) -> int:
    """`key` is the size of a mini-batch, in units of which each prompt gives some."""
    size, whole = source.count(key), prompts * units_per_prompt
    if whole % size or size % units_per_prompt:
        source.refuse(key, "mini-batches must be whole groups, and divide the step", whole)
        return 1
    source.set("train.updates_per_step", whole // size)
    return whole // size


def engine_layout(source: Source, tensor: int, data: int, has_whole_experts: bool) -> None:
    """Without experts to share, data parallelism is what spare devices do here anyway."""
    source.set("generation.tensor_parallel", tensor)
    if has_whole_experts:
        source.set_all("generation", data_parallel=data, expert_parallel=True)


def length_penalty(source: Source, key: str, limit: float, factor: float, longest: int) -> None:
    """DAPO's, which reaches `factor` at `limit` tokens. `key` is the number of tokens over which it rises."""
    buffer = source.count(key)
    if (rising := longest - (limit - buffer)) > 0:
        source.set("algorithm.overlong_share", rising / longest, key)
        source.set("algorithm.overlong_penalty", factor * rising / buffer)


def note_epochs(source: Source, epochs: int, prompts: int, what_is_set: str) -> None:
    source.notes.append(
        f"The source stops after {epochs} epoch{'s' * (epochs > 1)}, which is {epochs} × (rows // {prompts}) steps. "
        f"The rows are not counted, so {what_is_set}."
    )
