"""What NeMo-RL and verl both have, under different keys."""

from nemo_rl_mg.commands.convert.model_facts import facts_of
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import as_number
from nemo_rl_mg.models.fp8 import TRAINER_FORMATS, TRAINER_RECIPES

NEVER = 1_000_000  # steps
ONLY_TEXT = "only text is trained on here, with no images, video or audio"


def fully_sharded(source: Source, tensor: int = 1, context: int = 1, expert: int = 1) -> None:
    source.set_all("parallel", tensor=tensor, context=context, expert=expert)
    source.set("parallel.fully_sharded", True)


def check_model(source: Source, key: str) -> None:
    """`key` names it."""
    if not source.text(key):
        source.refuse(key, "it is required")
    elif facts_of(source.text(key)).is_multimodal:
        source.refuse(key, f"this is a multimodal model, and {ONLY_TEXT}")


def tokenizer(source: Source, key: str, model_key: str) -> None:
    if source.text(key).lower() not in ("", source.text(model_key).lower()):
        source.carry(key, "model.tokenizer")


def require_same(source: Source, key: str, other: str, reason: str) -> None:
    """`key` may also be null, or left out."""
    value = as_number(source.get(key))
    if value is not None and value != as_number(source.peek(other)):
        source.refuse(key, reason, source.peek(other))


def sft(source: Source, longest_row: int) -> None:
    """Takes away what a table's defaults say of sampling and of the RL loss."""
    source.drop("generation")
    source.drop("algorithm")
    source.set("algorithm.name", "sft")
    source.set("generation.max_new_tokens", 1)
    source.set("data.max_prompt_tokens", max(1, longest_row - 1))
    source.notes.append(
        f"A row may have {longest_row} tokens, which are data.max_prompt_tokens and generation.max_new_tokens "
        "together. Its replies may take any share of them."
    )


def adopt_critic(source: Source, critic: Source) -> None:
    """`critic` was split off, and translated as if it were a policy."""
    source.rejoin(critic)
    # Or it would have the policy's.
    unless_set = {"model.lora": None, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    unless_set |= {"optimizer.warmup_start_lr": 0, "optimizer.min_lr": 0, "parallel.fully_sharded": False}
    unless_set |= {f"parallel.{name}": 1 for name in ("pipeline", "virtual_pipeline", "expert_tensor")}
    critic.drop("model.train_mtp")
    for key, value in (unless_set | critic.ours).items():
        if key.startswith(("model.", "parallel.", "optimizer.")):
            source.set(f"critic.{key}", value)


def trainer_fp8(source: Source, section: str) -> None:
    """Both sources have Megatron's own names in `section`."""
    for name, choices in (("fp8", TRAINER_FORMATS), ("fp8_recipe", TRAINER_RECIPES)):
        if source.get(f"{section}.{name}") is not None:
            choice = source.choice(f"{section}.{name}", {choice: choice for choice in choices})
            source.set(f"model.megatron.{name}", choice)
    source.notes.append("FP8 training has never been run here. Weights stay in bfloat16, whatever fp8_param is.")


def engine_fp8(source: Source) -> None:
    source.set("generation.vllm.quantization", "fp8_per_block")  # both sources scale blocks of 128 × 128
    source.notes.append("FP8 generation has never been run here. vLLM chooses the layers that stay in bfloat16.")


def router_bias(source: Source, section: str) -> None:
    """Both sources have Megatron's own names in `section`. Without a bias, Megatron ignores the rate."""
    key = f"{section}.moe_router_bias_update_rate"
    rate = source.number(key)
    if not rate:
        return
    has_bias = facts_of(source.ours.get("model.name")).has_router_bias
    if has_bias is None:
        has_bias = source.peek(f"{section}.moe_router_enable_expert_bias")
    if has_bias and source.ours.get("model.lora"):
        source.notes.append("With LoRA, the routers' biases stay as they are here.")
    elif has_bias:
        source.set("model.router_bias_update_rate", rate, key)
    elif has_bias is None and not source.ours.get("model.lora"):
        source.notes.append(f"If the model's routers have a bias, set model.router_bias_update_rate={rate}.")


def train_mtp(source: Source, key: str, detach_key: str) -> None:
    """`key` turns it on."""
    if not source.flag(detach_key):
        source.refuse(detach_key, "the draft layer's loss never reaches the policy here", True)
    if source.ours.get("model.lora"):
        source.refuse(key, "with LoRA, the draft layer can't be trained")
    source.set("model.train_mtp", True)
    source.notes.append("Only the first draft layer is trained, one token ahead. Its loss has no weight.")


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
