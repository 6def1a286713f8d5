"""A recipe's `generation` section, made small. Without a real GPU, vLLM runs where it can be ready in a minute."""

from nemo_rl_mg.commands.rehearse.machine import Machine
from nemo_rl_mg.commands.rehearse.shrinking.model import without_sizes
from nemo_rl_mg.compat import vllm_kernels
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.schema import Generation
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.resolve.checks import drafts_on_transformers
from nemo_rl_mg.resolve.defaults import backend_of

MOST_SAMPLES_PER_PROMPT = 4
MOST_NEW_TOKENS = 8
MOST_CPU_VLLM_RANKS = 2


def small_generation(recipe: Recipe, trainer_ranks: int, machine: Machine) -> tuple[Generation, list[str]]:
    """And what it leaves unchecked."""
    generation = recipe.generation
    if not recipe.generates:
        return generation, []
    unchecked = []
    small = generation.replace(
        samples_per_prompt=min(generation.samples_per_prompt, MOST_SAMPLES_PER_PROMPT),
        max_new_tokens=min(generation.max_new_tokens, MOST_NEW_TOKENS),
        tensor_parallel=min(generation.tensor_parallel, 2),
        pipeline_parallel=min(generation.pipeline_parallel, 2),
        data_parallel=min(generation.data_parallel, 2),
        offload=generation.offload is not False,  # `auto` is on, as it would be on a GPU
        vllm=without_sizes(generation.vllm) if machine.has_real_gpus else {},
    )

    shape = shape_of(recipe)
    if small.pipeline_parallel > 1 and shape.is_hybrid and shape.experts and machine.has_real_gpus:
        small = small.replace(pipeline_parallel=1)  # vLLM's Nemotron-H fails in a stage that has no experts
        unchecked.append("generation.pipeline_parallel, for which the small model has too few layers")

    spare_devices = machine.devices() - trainer_ranks
    is_dedicated = generation.dedicated_devices > 0
    if is_dedicated and spare_devices == 0:
        is_dedicated = False
        unchecked.append("dedicated devices, since none is spare")

    if machine.has_real_gpus:
        available_devices = spare_devices if is_dedicated else trainer_ranks
        for size in ("data_parallel", "pipeline_parallel", "tensor_parallel"):
            if getattr(small, size) > 1 and small.replica_devices > available_devices:
                small = small.replace(**{size: 1})
                unchecked.append(f"generation.{size}, for which there are too few devices")

    if backend_of(recipe, on_gpu=machine.has_gpus or recipe.cluster.device == "cuda") != "vllm":
        return _on_transformers(recipe, small, is_dedicated, unchecked), unchecked
    if not machine.has_real_gpus:
        # Dedicated devices hold one replica. Colocated, there is an engine on each of the trainer's.
        engine_ranks = small.replica_devices if is_dedicated else trainer_ranks
        obstacle = _obstacle_to_cpu_vllm(recipe, engine_ranks, small.replica_devices)
        if obstacle:
            unchecked.append(f"vLLM, since {obstacle}: transformers generated")
            return _on_transformers(recipe, small, is_dedicated, unchecked), unchecked
    dedicated_devices = small.replica_devices if is_dedicated else 0
    return small.replace(backend="vllm", dedicated_devices=dedicated_devices), unchecked


def _obstacle_to_cpu_vllm(recipe: Recipe, engine_ranks: int, replica_ranks: int) -> str | None:
    if not shape_of(recipe).runs_on_cpu_vllm:
        return "a CPU build can't run this architecture"
    if engine_ranks > MOST_CPU_VLLM_RANKS or engine_ranks % replica_ranks != 0:
        return f"it would need {max(engine_ranks, replica_ranks)} processes"
    if not vllm_kernels.library_path().exists():
        return "`nemo-rl-mg setup` has not built its CPU kernels"
    return None


def _on_transformers(recipe: Recipe, generation: Generation, is_dedicated: bool, unchecked: list[str]) -> Generation:
    """Its replica is one device."""
    if generation.speculation and not drafts_on_transformers(recipe):
        generation = generation.replace(speculation=None)
        unchecked.append("generation.speculation")
    return generation.replace(
        backend="transformers",
        dedicated_devices=1 if is_dedicated else 0,
        tensor_parallel=1,
        pipeline_parallel=1,
        data_parallel=1,
        expert_parallel=False,
        replay_routes="auto",
    )
