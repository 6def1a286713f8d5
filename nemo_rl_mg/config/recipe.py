"""The whole recipe: its sections, what follows from them, and where they must agree."""

from typing import Any, Literal, Self

from pydantic import model_validator

from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.config.schema import (
    Cluster,
    Critic,
    Data,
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
        listed = [self.reward] if isinstance(self.reward, str) else self.reward or []
        return [Reward(function=reward) if isinstance(reward, str) else reward for reward in listed]

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards or self.environment.name)

    @property
    def generates(self) -> bool:
        return self.algorithm.name != "sft"

    @property
    def roles(self) -> list[Role]:
        """The models that the trainer's devices hold."""
        needs: dict[Role, bool] = {
            "critic": self.algorithm.advantage == "gae",
            "teacher": self.algorithm.loss == "distill",
        }
        return ["policy", *(role for role, is_needed in needs.items() if is_needed)]

    @property
    def devices(self) -> int:
        return self.cluster.nodes * self.cluster.devices_per_node

    @property
    def trainer_ranks(self) -> int:
        return self.devices - self.generation.dedicated_devices

    @property
    def generator_devices(self) -> int:
        return self.generation.dedicated_devices or self.devices

    @property
    def data_parallel(self) -> int:
        return self.trainer_ranks // (self.parallel.tensor * self.parallel.pipeline * self.parallel.context)

    @model_validator(mode="before")
    @classmethod
    def _without_rewards(cls, values: Any) -> Any:
        """Other defaults, where the loss needs no reward."""
        algorithm, output = values.get("algorithm"), values.get("output", {})
        if isinstance(algorithm, dict) and algorithm.get("name") in ("sft", "distill") and not values.get("reward"):
            output = {"best_metric": "validation/loss"} | output if isinstance(output, dict) else output
            return values | {"reward": None, "output": output}
        return values

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        train, optimizer, dedicated = self.train, self.optimizer, self.generation.dedicated_devices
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
        if self.environment.name and not self.data.chat_template:
            raise ValueError("environment.name needs data.chat_template.")
        if not self.has_rewards and (self.algorithm.advantage != "none" or self.algorithm.dynamic_sampling):
            raise ValueError("reward can be empty only with an environment.name.")
        if self.data.prompt_template and "{prompt}" not in self.data.prompt_template:
            raise ValueError("data.prompt_template must have {prompt} in it.")
        if train.max_staleness and not dedicated:
            raise ValueError("train.max_staleness above 0 needs generation.dedicated_devices, to generate meanwhile.")
        return self
