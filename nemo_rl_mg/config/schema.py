"""Every key of a recipe, with its default and meaning. docs/recipe-keys.md is generated from this file."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Files = Text | Annotated[list[Text], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Model(Section):
    name: Text
    """A Hugging Face hub id, or a folder."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on GPU and float32 on CPU. Gradients and optimizer state are always float32."""
    recompute_activations: bool = False
    """Keep only each layer's input, and run the layer again in the backward pass."""
    freeze_router: bool = False
    """Don't train the routers of MoE layers."""
    router_dtype: Literal["model", "float32", "float64"] = "float32"
    """The precision of the routers' logits."""
    router_aux_loss_coef: NonNegative = 0.0
    """The weight of a loss that balances the experts. It costs one more forward pass."""
    lora: None = None
    """Reserved. Every weight is trained."""
    megatron: dict[str, Any] = {}
    """Fields of Megatron's `TransformerConfig`, passed through."""


class Cluster(Section):
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is cuda where there is a GPU. With `cuda`, a machine without one is refused."""
    nodes: Count = 1
    """Machines. More than one needs `cluster.address`."""
    devices_per_node: Count = 1
    """GPUs; processes on CPU."""
    address: Text | None = None
    """A running Ray cluster, as `host:port`. Without one, Ray starts inside the run, on loopback."""


class Parallel(Section):
    tensor: Count = 1
    """Ranks that share each weight matrix. Sequence parallelism comes with it."""
    pipeline: Count = 1
    """Ranks that share the layers."""
    context: Count = 1
    """Ranks that share each sequence."""
    expert: Count = 1
    """Ranks that share the experts of a layer. They take no devices of their own."""
    expert_tensor: Count = 1
    """Ranks that share each expert's matrices."""
    virtual_pipeline: Count = 1
    """Stages on each pipeline rank, interleaved."""
    layers_per_stage: list[Count] | None = None
    """The layers of each of the pipeline × virtual_pipeline stages. By default, as even as they can be."""
    overlap_communication: bool = True
    """Reduce gradients during the backward pass, and gather parameters during the forward pass."""


class Data(Section):
    train: Files | None = None
    """A JSONL file, or a list of them. Training needs it."""
    validation: Files | None = None
    """Held-out prompts, in the same form."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are dropped and counted. By default, the model's length less `generation.max_new_tokens`."""
    chat_template: bool = True
    """Render prompts with the model's chat template. A string becomes one user message."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message of its own."""


class Sampling(Section):
    samples_per_prompt: Count = 8
    """The size of a group."""
    temperature: Positive = 1.0
    """Divides the logits."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the fewest tokens that hold this much probability."""
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """Sample from this many tokens, and those tied with the last. null, -1 and 0 turn it off."""

    @field_validator("top_k")
    @classmethod
    def _off_is_none(cls, top_k: int | None) -> int | None:
        return top_k if top_k and top_k > 0 else None


class Generation(Sampling):
    max_new_tokens: Count = 512
    """The longest response."""
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` is vllm on GPU and transformers on CPU."""
    dedicated_devices: Whole = 0
    """Devices that only generate, taken out of the cluster's. 0 shares the trainer's."""
    tensor_parallel: Count = 1
    """Devices for each replica of the engine."""
    bucket_mib: Positive = 128.0
    """New weights reach the engines in buckets of this size."""
    vllm: dict[str, Any] = {}
    """Fields of vLLM's `EngineArgs`, passed through."""


class Validation(Sampling):
    samples_per_prompt: Count = 1
    """Responses to each prompt."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token."""
    every: Count = 10
    """Steps between validations. There is also one before the first step and one after the last."""


class Algorithm(Section):
    name: Literal["grpo"] = "grpo"
    """The algorithm."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL divergence from the initial model. At 0, no reference model is kept."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio to the old policy is clipped below at 1 less this."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped above at 1 plus this."""
    importance_max: Positive = 2.0
    """The cap on a token's weight, which is its old probability over the generator's."""


class Optimizer(Section):
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    beta1: Beta = 0.9
    """The decay of the gradient's mean."""
    beta2: Beta = 0.999
    """The decay of its square's mean."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled. Norms and biases don't decay."""
    max_grad_norm: Positive | None = 1.0
    """The gradient's norm is clipped at this."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to `min_lr` over the steps after warm-up."""
    min_lr: NonNegative = 0.0
    """Where the schedule ends."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises linearly."""
    warmup_start_lr: NonNegative = 0.0
    """Where warm-up begins."""


class Train(Section):
    steps: Count = 100
    """Rounds of generation."""
    prompts_per_step: Count = 32
    """Groups in a step."""
    updates_per_step: Count = 1
    """Optimizer steps, on disjoint mini-batches of whole groups. Metrics are their mean."""
    tokens_per_microbatch: Count | Literal["auto"] = "auto"
    """A longer sequence goes alone. `auto` is 8,192 on GPU and 2,048 on CPU, times `parallel.context`."""
    packing: bool | Literal["auto"] = "auto"
    """Join sequences end to end, instead of padding them. `auto` packs every tested family."""
    max_staleness: Literal[0] = 0
    """Policy versions that a sample may lag."""
    seed: Whole = 0
    """Decides the order of the prompts and every sample."""


class Output(Section):
    dir: Text = "runs/run"
    """The run directory. For a recipe file, `runs/` and the file's name by default."""
    save_every: Count | None = 50
    """Steps between checkpoints. The last step is saved too. null saves none."""
    rollouts: Literal["sample", "all", "none"] = "sample"
    """Which samples are written out. `sample` is the first four groups of each step."""


class Recipe(Section):
    model: Model
    cluster: Cluster = Cluster()
    parallel: Parallel = Parallel()
    data: Data = Data()
    reward: Text = "math"
    """`math`, or your own as `my_file.py:function`."""
    generation: Generation = Generation()
    validation: Validation = Validation()
    algorithm: Algorithm = Algorithm()
    optimizer: Optimizer = Optimizer()
    train: Train = Train()
    output: Output = Output()

    @property
    def devices(self) -> int:
        return self.cluster.nodes * self.cluster.devices_per_node

    @property
    def trainer_ranks(self) -> int:
        return self.devices - self.generation.dedicated_devices

    @property
    def data_parallel(self) -> int:
        return self.trainer_ranks // (self.parallel.tensor * self.parallel.pipeline * self.parallel.context)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        train, optimizer, dedicated = self.train, self.optimizer, self.generation.dedicated_devices
        if self.trainer_ranks < 1:
            raise ValueError(
                f"generation.dedicated_devices is {dedicated}, which leaves none of the cluster's {self.devices} "
                "to train on. Raise cluster.devices_per_node."
            )
        if train.updates_per_step > train.prompts_per_step:
            raise ValueError(f"train.updates_per_step must be at most train.prompts_per_step, {train.prompts_per_step}.")
        for key in ("min_lr", "warmup_start_lr"):
            if getattr(optimizer, key) > optimizer.lr:
                raise ValueError(f"optimizer.{key} must be at most optimizer.lr, {optimizer.lr}.")
        if self.data.system_prompt is not None and not self.data.chat_template:
            raise ValueError("data.system_prompt needs data.chat_template.")
        return self
