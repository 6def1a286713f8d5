"""verl's arguments: those of its naive and DAPO managers for one sample, and of its batch manager for a list."""

from nemo_rl_mg.rewards.conventions import Arguments
from nemo_rl_mg.rewards.inputs import RewardInput


def arguments(sample: RewardInput) -> Arguments:
    standard = {
        "data_source": sample.source,
        "solution_str": sample.response,
        "ground_truth": sample.answer,
        "extra_info": _extra_info(sample),
    }
    unless_a_column = {"response_without_thinking": sample.response_without_thinking, "finished": sample.finished}
    own = {"prompt": sample.prompt, "response": sample.response, "answer": sample.answer}
    return Arguments(standard, on_request=unless_a_column | sample.row | own)


def batch_arguments(samples: list[RewardInput]) -> Arguments:
    standard: dict[str, object] = {
        "data_sources": [sample.source for sample in samples],
        "solution_strs": [sample.response for sample in samples],
        "ground_truths": [sample.answer for sample in samples],
        "extra_infos": [_extra_info(sample) for sample in samples],
    }
    columns: dict[str, object] = {name: [sample.row.get(name) for sample in samples] for name in samples[0].row}
    return Arguments(standard, on_request=columns)


def _extra_info(sample: RewardInput) -> object:
    """verl adds two keys to the row's own. Each sample has a copy, since functions write to it."""
    extra_info = sample.row.get("extra_info", sample.row.get("metadata"))  # the second is slime's name
    if not isinstance(extra_info, dict):
        return extra_info
    trajectory = sample.trajectory
    if trajectory is None:
        return dict(extra_info)
    scores = {} if trajectory.reward is None else {"episode": trajectory.reward}
    return {"num_turns": trajectory.turns, "rollout_reward_scores": scores} | extra_info
