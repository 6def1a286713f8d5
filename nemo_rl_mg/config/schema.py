"""The sections' keys, with their defaults and meanings. docs/recipe-keys.md is generated from them."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from nemo_rl_mg.config.section import Beta, Count, Files, NonNegative, Positive, Section, Share, Switch, Text, Whole

LORA_TARGETS = ("attention", "mlp", "experts", "mamba")


class Lora(Section):
    rank: Count = 8
    """Of each adapter. `parallel.tensor` must divide it."""
    alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. By default it is the rank."""
    targets: Annotated[list[Literal[*LORA_TARGETS]], Field(min_length=1)] = list(LORA_TARGETS)  # type: ignore[valid-type]
    """The kinds of projection that get one."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class Model(Section):
    name: Text
    """A Hugging Face hub id, or a folder."""
    tokenizer: Text | None = None
    """Likewise, for a tokenizer and chat template in place of the model's own. Exports get them."""
    config_overrides: dict[str, Any] = {}
    """Changes to the text model's `config.json`, such as `rope_parameters`. Trainer, engines and exports get them."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on GPU and float32 on CPU. Gradients and optimizer state are always float32."""
    layer_spec: Literal["auto", "transformer_engine", "portable"] = "auto"
    """Whose layers the trainer runs. `auto` is Transformer Engine's on GPU, where that is installed."""
    float32_head: bool = False
    """Compute the logits in float32, in the trainer and the generator alike."""
    recompute_activations: bool = False
    """Keep only each layer's input, and run the layer again in the backward pass."""
    freeze_router: bool = False
    """Don't train the routers of MoE layers."""
    router_dtype: Literal["model", "float32", "float64"] = "float32"
    """The precision of the routers' logits."""
    router_aux_loss_coef: NonNegative = 0.0
    """The weight of a loss that balances the experts. It costs one more forward pass."""
    router_bias_update_rate: NonNegative = 0.0
    """After each update, a router's bias for an expert falls by this if it had more than its share, and else rises."""
    train_mtp: bool = False
    """Train the model's multi-token prediction layer on the responses. The policy's gradient stays as it is."""
    lora: Lora | None = None
    """Train low-rank adapters, and no other weight."""
    megatron: dict[str, Any] = {}
    """Fields of Megatron's `TransformerConfig`, passed through."""


class Cluster(Section):
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is cuda where there is a GPU. With `cuda`, a machine without one is refused."""
    nodes: Count = 1
    """Machines. More than one needs `cluster.address`."""
    devices_per_node: Count = 1
    """GPUs; processes on CPU."""
    agents_per_node: Count = 64
    """Episodes of an `agent` that run at once on each, every one in processes of its own."""
    device_memory_gib: Positive = 80.0
    """Of each GPU, for `plan` and for the warning that a run won't fit."""
    host_memory_gib: Positive = 1536.0
    """Likewise, of each node's own memory."""
    address: Text | None = None
    """A running Ray cluster, as `host:port`. Without one, Ray starts inside the run, on loopback."""
    heartbeat_seconds: Positive = 120.0
    """A worker that gives no sign of life for this long is taken for dead."""
    stall_seconds: Positive | None = 900.0
    """So is one that takes this long over one micro-batch, decoding step or tensor. null waits for ever."""
    max_restarts: Whole = 3
    """How often a run starts again from its checkpoint after a worker's death, and how often a generator does."""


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
    fully_sharded: bool = False
    """Data-parallel ranks share the weights and gradients too, and gather a layer when they need it."""
    overlap_communication: bool = True
    """Reduce gradients during the backward pass, and gather parameters during the forward pass."""


class Reward(Section):
    function: Text
    """`math`, `my_file.py:function` or `my.module:function`."""
    weight: float = 1.0
    """A sample's reward is the weighted sum."""
    name: Text | None = None
    """Its name in the metrics. By default, the function's."""
    sources: list[Text] | None = None
    """The data sources that it scores. By default, all."""
    options: dict[str, Any] = {}
    """More keyword arguments for it."""


class Scoring(Section):
    workers: Count | Literal["auto"] = "auto"
    """Processes that call the reward functions. `auto` is half of the cores, and at most 16."""
    max_concurrent_calls: Count = 256
    """Calls of async reward functions that may wait at once. They share one more process."""
    timeout_seconds: Positive = 60.0
    """A call that takes longer is ended, and its sample left out."""
    max_failure_share: Share = 0.5
    """The run stops if more of a step's samples fail, in the reward, the environment or the agent."""


class Environment(Section):
    name: Text | None = None
    """`my_file.py:Class`, for episodes of several turns, or `openenv`, for a server at `options.url`."""
    options: dict[str, Any] = {}
    """Keyword arguments for the class."""
    max_turns: Count = 8
    """Replies in one episode."""
    timeout_seconds: Positive = 300.0
    """An episode is left out if one of its environment's calls takes longer."""


class Agent(Section):
    name: Text | None = None
    """`my_agent.py:function`, which calls the policy with an OpenAI or Anthropic client."""
    command: Annotated[list[str], Field(min_length=1)] | None = None
    """Or a program and its arguments, which is run for each episode."""
    options: dict[str, Any] = {}
    """More keyword arguments for the function."""
    max_calls: Count = 200
    """To the policy, in one episode. A further one is refused."""
    timeout_seconds: Positive = 600.0
    """An episode is left out if its agent goes this long without waiting for the policy."""

    @property
    def is_set(self) -> bool:
        return bool(self.name or self.command)


class Endpoint(Section):
    host: Text = "127.0.0.1"
    """The address at which agents call the policy. `node` is the driver's in the cluster, which other nodes need."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """0 takes a free one."""
    max_request_mib: Positive = 16.0
    """A larger request is refused."""


class DataSource(Section):
    train: Files | None = None
    """Its own files. Without any, it has the rows of `data.train` that name it in their `data_source`."""
    validation: Files | None = None
    """Likewise, of held-out prompts."""
    weight: NonNegative | None = None
    """Its share of the prompts, against the other sources' 1. If no source has one, each row counts the same."""
    reward: Text | list[Text | Reward] | None = "inherit"
    """In place of the recipe's `reward`."""
    agent: Agent | None = None
    """In place of the recipe's `agent` and `environment`."""
    environment: Environment | None = None
    """Likewise."""
    max_new_tokens: Count | None = None
    """A lower limit than `generation.max_new_tokens`."""


class Data(Section):
    train: Files | None = None
    """A file, a glob, a hub data set as `owner/name[:config][@split]`, or a list of them. Training needs it."""
    validation: Files | None = None
    """Held-out prompts, in the same form."""
    prompt_column: Text | None = None
    """By default, found by its name. A dot reaches into a nested column."""
    answer_column: Text | None = None
    """Likewise, for what the reward compares a response with."""
    completion_column: Text | None = None
    """Likewise, for the reply that `sft` trains on. It needs none if the prompt's messages have the replies."""
    max_prompt_tokens: Count | None = None
    """By default, the model's length less `generation.max_new_tokens`."""
    long_prompts: Literal["drop", "refuse"] = "drop"
    """What becomes of a longer prompt. Dropped ones are counted."""
    chat_template: bool | Text = True
    """true is the tokenizer's own, and text is Jinja or a file of it. With false, prompts are used as they are."""
    decimal_comma: bool | None = None
    """Whether an answer such as `3,5` means 3.5. By default, a file that leaves this in doubt gets a message."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message of its own."""
    prompt_template: Text | None = None
    """Text with `{prompt}` in it, which takes the place of the last user message."""
    chat_template_options: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Shuffle each epoch anew. With false, rows are taken in their given order, as for a curriculum."""
    sources: dict[str, DataSource] = {}
    """Settings of their own for some data sources, by name."""

    def files(self, split: str) -> list[tuple[str | None, list[str]]]:
        """Of "train" or "validation", each list with the source that has named it, if one has."""
        sections: dict[str | None, Data | DataSource] = {None: self}
        sections.update(self.sources.items())
        files = []
        for source, section in sections.items():
            names = getattr(section, split)
            if names is not None:
                files.append((source, [names] if isinstance(names, str) else names))
        return files


class Sampling(Section):
    samples_per_prompt: Count = 8
    """The size of a group."""
    temperature: Positive = 1.0
    """Divides the logits."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the fewest tokens that hold this much probability."""
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """Sample from this many tokens, and on CPU from those tied with the last. null, -1 and 0 turn it off."""

    @field_validator("top_k")
    @classmethod
    def _off_is_none(cls, top_k: int | None) -> int | None:
        return top_k if top_k and top_k > 0 else None


class Generation(Sampling):
    max_new_tokens: Count = 512
    """The longest response, in which an environment's tokens count too. For an agent, that of each call."""
    stop: Text | list[Text] = []
    """A reply also ends with the token that completes one of these strings, and keeps that token."""
    tool_parser: Text | None = None
    """One of vLLM's, such as `hermes`, which reads a reply's tool calls. By default, the chat template decides."""
    reasoning_parser: Text | None = None
    """Likewise, for its thinking."""
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` is vllm on GPU or for `speculation: mtp`, and otherwise transformers."""
    speculation: Literal["lookup", "mtp"] | None = None
    """Check several drafted tokens in a step. `lookup` drafts from text already seen, and `mtp` by the draft layer."""
    max_draft_tokens: Annotated[int, Field(ge=1, le=32)] | None = None
    """For a request in one step. By default 8 for `lookup`, and 2 for `mtp`."""
    balance_load: bool = True
    """Hold back what vLLM has no room for, start the likely longest first, and move waiting work to idle engines."""
    dedicated_devices: Whole = 0
    """Devices that only generate, taken out of the cluster's. With 0, the engines are colocated."""
    tensor_parallel: Count = 1
    """Devices that share each of the engine's matrices."""
    pipeline_parallel: Count = 1
    """Stages that the engine's layers are split into. Each is a tensor-parallel group, and may be on its own node."""
    data_parallel: Count = 1
    """Pipelines in one replica of the engine, each with requests of its own. They share an MoE's experts."""
    expert_parallel: bool = False
    """Give each device of a replica whole experts, instead of a slice of each."""
    replay_routes: Switch = "auto"
    """The trainer uses the experts that the generator chose. `auto` does for an MoE on vLLM."""
    replay_kept_set: Switch = "auto"
    """The trainer uses the top-k set that the generator sampled from. `auto` does for a top-k up to 256."""
    offload: Switch = "auto"
    """Hold on the host a policy whose devices generate, and a critic or teacher that is idle. `auto` does on GPU."""
    bucket_mib: Positive = 128.0
    """New weights reach the engines in buckets of this size."""
    verify_weight_sync: bool = False
    """In each sync, compare a checksum of every slice that an engine gets with that of the trainer's weight."""
    vllm: dict[str, Any] = {}
    """Fields of vLLM's `EngineArgs`, passed through."""

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def draft_tokens(self) -> int:
        return self.max_draft_tokens or (2 if self.speculation == "mtp" else 8)

    @property
    def is_colocated(self) -> bool:
        return self.dedicated_devices == 0

    @property
    def replica_devices(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel

    @property
    def devices_per_dp_rank(self) -> int:
        """They decode the same requests. vLLM orders a replica's ranks by DP rank, then stage, then TP rank."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def reporting_ranks(self) -> range:
        """The rank of a replica that reports each DP rank's completions."""
        return range(0, self.replica_devices, self.devices_per_dp_rank)

    @property
    def memory_share(self) -> float:
        """Of a GPU, that vLLM takes."""
        return self.vllm.get("gpu_memory_utilization", 0.85 if self.dedicated_devices else 0.7)


class Validation(Sampling):
    samples_per_prompt: Count = 1
    """Responses to each prompt."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token."""
    every: Count = 10
    """Steps between validations. There is also one before the first step and one after the last."""
    max_prompts: Count | None = None
    """Use only the first so many."""
    pass_reward: float = 1.0
    """For pass@k, a response passes with this reward or more."""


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
    on_host: bool = False
    """Keep a bfloat16 model's float32 copy and Adam's moments on the host, and step there."""


class Critic(Section):
    model: dict[str, Any] = {}
    """Keys of `model` that differ from the policy's."""
    parallel: dict[str, Any] = {}
    """Likewise, of `parallel`."""
    optimizer: dict[str, Any] = {}
    """Likewise, of `optimizer`."""


class Teacher(Section):
    model: dict[str, Any] = {}
    """Keys of `model`, with at least its `name`. Only `dtype` and `layer_spec` are the policy's by default."""
    parallel: dict[str, Any] = {}
    """Keys of `parallel`. By default, each trainer device holds the whole teacher."""


class Train(Section):
    steps: Count = 100
    """Rounds of generation."""
    prompts_per_step: Count = 32
    """Groups in a step."""
    updates_per_step: Count = 1
    """Optimizer steps, on disjoint mini-batches of whole groups. Metrics are their mean."""
    tokens_per_microbatch: Count | Literal["auto"] = "auto"
    """A longer sequence goes alone. `auto` is 8,192 on GPU and 1,024 on CPU, times `parallel.context`."""
    packing: Switch = "auto"
    """Join sequences end to end, instead of padding them. `auto` packs every tested family."""
    share_prompts: Switch = "auto"
    """Compute once any prefix that sequences share, such as a group's prompt. `auto` does if they are packed."""
    skip_idle_work: bool = True
    """Leave out the samples and the passes that can't affect the update."""
    score_early: Switch = "auto"
    """Score most samples while dedicated engines finish the rest. `auto` does on GPUs."""
    max_staleness: Whole = 0
    """Policy versions that a sample may lag. Above 0, later steps' groups start while this step's last samples end."""
    time_limit_minutes: Positive | None = None
    """Save and stop in time for this, counted from the command's start. In a Slurm job, its own limit holds too."""
    seed: Whole = 0
    """Decides the order of the prompts and every sample."""
    start_from: Text | None = None
    """Another run's checkpoint, whose weights this run starts with. The optimizer and the steps start afresh."""
    from_rollouts: Text | None = None
    """Train on saved rollouts, with no generator: a run directory for each step's own, or one file for every step."""


class Output(Section):
    dir: Text = "runs/run"
    """The run directory. For a recipe file, `runs/` and the file's name by default."""
    save_every: Count | None = 50
    """Steps between checkpoints. The last step is saved too. null saves none."""
    keep_last: Count | None = 2
    """How many of the newest checkpoints stay. null keeps all."""
    keep_best: Whole = 1
    """How many more stay for their `best_metric`."""
    best_metric: Annotated[str, Field(pattern="^validation/")] = "validation/reward"
    """A validation metric. More is better, except for the loss. Only a step that is validated and saved has it."""
    profile_step: Count | None = None
    """Write a PyTorch profiler trace of this step, for each trainer rank, to `profiles/`."""
    rollouts: Literal["sample", "all", "none"] = "sample"
    """Which samples are written out. `sample` is the first four groups of each step, and all of a validation."""


class Tracking(Section):
    tensorboard: bool = False
    """Write events to `tensorboard/` in the run directory."""
    wandb: dict[str, Any] | None = None
    """Arguments of `wandb.init`, such as `{project: mine}`. Needs the `wandb` extra."""
    mlflow: dict[str, Any] | None = None
    """Any of `tracking_uri`, `experiment_name`, `run_name` and `tags`. Needs the `mlflow` extra."""


class Slurm(Section):
    minutes: Count = 240
    """The time limit of each job. The run is requeued until it is done."""
    options: dict[str, str | int | bool] = {}
    """More options of `sbatch`, such as `{account: mine, partition: gpu}`. false takes one of ours away."""
    container_image: Text | None = None
    """Run in this image, by way of Pyxis. It must have `nemo-rl-mg` installed."""
    container_mounts: list[Text] = []
    """As `source:target`. The run directory and the current one are mounted already."""
