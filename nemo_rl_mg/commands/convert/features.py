"""What NeMo-RL and verl both have, under different keys."""

from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import as_number

NEVER = 1_000_000  # steps


def fully_sharded(source: Source, tensor: int = 1, context: int = 1, expert: int = 1) -> None:
    source.set_all("parallel", tensor=tensor, context=context, expert=expert)
    source.set("parallel.fully_sharded", True)


def refuse_lora(source: Source, key: str, off: bool | int) -> None:
    """`key` turns it on, and `off` is its value without LoRA."""
    source.refuse(key, "LoRA's adapters differ here, so convert without it, and then set model.lora", off)


def refuse_critic(source: Source, key: str) -> None:
    """`key` asks for GAE."""
    source.refuse(key, "only GRPO converts, so convert without a critic, and then set algorithm.name=ppo", "grpo")


def betas(source: Source, key: str) -> None:
    pair = source.get(key)
    if not (isinstance(pair, list) and len(pair) == 2):
        source.refuse(key, "it must be two numbers")
        return
    for name, value in zip(("beta1", "beta2"), pair, strict=True):
        source.set(f"optimizer.{name}", as_number(value), key)


def note_torch_decay(source: Source) -> None:
    if source.ours.get("optimizer.weight_decay"):
        source.notes.append("Weight decay leaves out norms and biases here, which PyTorch's AdamW decays too.")


def updates(source: Source, key: str, prompts: int, units_per_prompt: int = 1) -> int:
    """Sets and gives the updates a step. `key` is a mini-batch's size: verl's in prompts, NeMo-RL's in samples."""
    minibatch_size = source.count(key)
    step_size = prompts * units_per_prompt
    if step_size % minibatch_size != 0 or minibatch_size % units_per_prompt != 0:
        source.refuse(key, "mini-batches must be whole groups, and divide the step", step_size)
        return 1
    updates_per_step = step_size // minibatch_size
    source.set("train.updates_per_step", updates_per_step)
    return updates_per_step


def engine_layout(source: Source, tensor: int, pipeline: int, data: int, has_whole_experts: bool) -> None:
    """Without experts to share, data parallelism is what spare devices do here anyway."""
    source.set_all("generation", tensor_parallel=tensor, pipeline_parallel=pipeline)
    if has_whole_experts:
        source.set_all("generation", data_parallel=data, expert_parallel=True)


def length_penalty(source: Source, key: str, limit: float, factor: float, longest: int) -> None:
    """DAPO's, which reaches `factor` at `limit` tokens. `key` is the number of tokens over which it rises.

    Ours reaches its full value at the `longest` response. With a limit of 576, a buffer of 128 and responses of up
    to 512 tokens, it starts at 448 and rises over the last 64, to half of `factor`.
    """
    buffer = source.count(key)
    start = limit - buffer
    rising_tokens = longest - start
    if rising_tokens > 0:
        source.set("algorithm.overlong_share", rising_tokens / longest, key)
        source.set("algorithm.overlong_penalty", factor * rising_tokens / buffer)


def note_epochs(source: Source, epochs: int, prompts: int, what_is_set: str) -> None:
    unit = "epochs" if epochs > 1 else "epoch"
    source.notes.append(
        f"The source stops after {epochs} {unit}, which is {epochs} × (rows // {prompts}) steps. "
        f"The rows are not counted, so {what_is_set}."
    )
