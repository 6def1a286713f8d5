"""The whole recipe: its sections, what follows from them, and where they must agree."""

from typing import Any, Literal, Self

from pydantic import model_validator

from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.config.schema import (
    Agent,
    Cluster,
    Critic,
    Data,
    Endpoint,
    Environment,
    Generation,
    Model,
    Optimizer,
    Output,
    Parallel,
    Reward,
    Scoring,
    Slurm,
    Teacher,
    Tracking,
    Train,
    Validation,
)
from nemo_rl_mg.config.section import Section, Text
from nemo_rl_mg.config.tasks import Task, as_rewards, check_tasks, task_of

Role = Literal["policy", "critic", "teacher"]


class Recipe(Section):
    model: Model
    cluster: Cluster = Cluster()
    parallel: Parallel = Parallel()
    data: Data = Data()
    reward: Text | list[Text | Reward] | None = "math"
    """`math`, your own as `my_file.py:function`, or a list. null, the default of `sft` and `distill`, gives none."""
    scoring: Scoring = Scoring()
    environment: Environment = Environment()
    agent: Agent = Agent()
    endpoint: Endpoint = Endpoint()
    generation: Generation = Generation()
    validation: Validation = Validation()
    algorithm: Algorithm = Algorithm()
    optimizer: Optimizer = Optimizer()
    critic: Critic = Critic()
    teacher: Teacher = Teacher()
    train: Train = Train()
    output: Output = Output()
    tracking: Tracking = Tracking()
    slurm: Slurm = Slurm()

    @property
    def rewards(self) -> list[Reward]:
        """Without those that a data source has of its own."""
        return as_rewards(self.reward)

    def task_of(self, source: str | None) -> Task:
        return task_of(self, source)

    @property
    def tasks(self) -> list[Task]:
        """The recipe's own, and that of each source in `data.sources`."""
        return [self.task_of(source) for source in (None, *self.data.sources)]

    @property
    def has_rewards(self) -> bool:
        return any(task.has_rewards for task in self.tasks)

    @property
    def needs_rewards(self) -> bool:
        return self.algorithm.advantage != "none" or self.algorithm.dynamic_sampling

    @property
    def generates(self) -> bool:
        return self.algorithm.name != "sft"

    @property
    def drafts_by_mtp(self) -> bool:
        """vLLM also has a name for the method in each family, such as deepseek_mtp."""
        options = self.generation.vllm
        method = options.get("spec_method") or (options.get("speculative_config") or {}).get("method")
        return self.generates and (self.generation.speculation == "mtp" or str(method).endswith("mtp"))

    @property
    def has_mtp(self) -> bool:
        """Whether the trainer holds the model's multi-token prediction layer."""
        return self.model.train_mtp or self.drafts_by_mtp

    @property
    def roles(self) -> list[Role]:
        """The models that the trainer's devices hold."""
        roles: list[Role] = ["policy"]
        if self.algorithm.advantage == "gae":
            roles.append("critic")
        if self.algorithm.loss == "distill":
            roles.append("teacher")
        return roles

    @property
    def devices(self) -> int:
        return self.cluster.nodes * self.cluster.devices_per_node

    @property
    def trainer_ranks(self) -> int:
        return self.devices - self.generation.dedicated_devices

    @property
    def generator_devices(self) -> int:
        dedicated = self.generation.dedicated_devices
        return dedicated if dedicated > 0 else self.devices

    @property
    def data_parallel(self) -> int:
        model_parallel = self.parallel.tensor * self.parallel.pipeline * self.parallel.context
        return self.trainer_ranks // model_parallel

    @model_validator(mode="before")
    @classmethod
    def _without_rewards(cls, values: Any) -> Any:
        """Other defaults, where the loss needs no reward."""
        algorithm = values.get("algorithm")
        is_imitation = isinstance(algorithm, dict) and algorithm.get("name") in ("sft", "distill")
        if not is_imitation or values.get("reward"):
            return values
        output = values.get("output", {})
        if isinstance(output, dict):
            output = {"best_metric": "validation/loss"} | output
        return values | {"reward": None, "output": output}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        train = self.train
        optimizer = self.optimizer
        dedicated = self.generation.dedicated_devices
        if self.trainer_ranks < 1:
            raise ValueError(
                f"generation.dedicated_devices is {dedicated}, which leaves none of the cluster's {self.devices} "
                "to train on. Raise cluster.devices_per_node."
            )
        if train.updates_per_step > train.prompts_per_step:
            raise ValueError(
                f"train.updates_per_step must be at most train.prompts_per_step, {train.prompts_per_step}."
            )
        for key in ("min_lr", "warmup_start_lr"):
            if getattr(optimizer, key) > optimizer.lr:
                raise ValueError(f"optimizer.{key} must be at most optimizer.lr, {optimizer.lr}.")
        if self.data.system_prompt is not None and not self.data.chat_template:
            raise ValueError("data.system_prompt needs data.chat_template.")
        check_tasks(self)
        if self.needs_rewards and not self.has_rewards:
            raise ValueError("reward can be empty only with an environment.name or an agent.")
        if self.data.prompt_template and "{prompt}" not in self.data.prompt_template:
            raise ValueError("data.prompt_template must have {prompt} in it.")
        return self
