"""Plain `transformers` in float32, in one process, one sequence at a time: what every layout must agree with."""

import random
import re
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp, without_gpu_kernels
from nemo_rl_mg.kernels import Scores
from nemo_rl_mg.models import hub
from tests.support.models import VOCAB, model_class


def load(folder):
    with without_gpu_kernels():
        loader = model_class(transformers.AutoConfig.from_pretrained(folder))
        model = loader.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    model.get_input_embeddings().padding_idx = None  # Megatron trains that row
    lift_time_step_clamp(model)
    return model


def outputs(model, batch):
    """What predicts each response token: logits, or a base model's hidden states."""
    sequences = zip(*(x.split(batch.lengths.tolist()) for x in (batch.tokens, batch.is_response)), strict=True)
    return torch.cat([model(ids[None].long(), use_cache=False)[0][0, :-1][mask[1:]] for ids, mask in sequences])


def scores(model, batch, temperature=1.0):
    table = (outputs(model, batch) / temperature).log_softmax(1)
    logprobs = table.gather(1, batch.tokens[batch.is_response].long()[:, None])[:, 0]
    return Scores(logprobs, torch.zeros_like(logprobs, dtype=torch.bool), logprobs, -(table.exp() * table).sum(1))


def read_weights(folder):
    return {name: tensor for file in hub.weight_files(Path(folder)) for name, tensor in load_file(file).items()}


def plain_weights(folder):
    """The text model's, by the names that the trainer and the engines have for them."""
    return _plain(read_weights(folder))


def _plain(tensors):
    plain = {}
    is_gpt_oss = any(name.endswith(".sinks") for name in tensors)
    for name, tensor in tensors.items():
        name = name.removeprefix("language_model.").replace("model.language_model.", "model.")
        name = name.replace("model.blocks.", "model.layers.")
        if re.search(r"visual\.|vision_tower\.|mm_projector\.", name):
            continue
        if stack := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?", name):
            kind = "bias" if stack[3] else "weight"
            for number, expert in enumerate(tensor):
                expert = expert.t() if is_gpt_oss else expert
                gate, up = (expert[::2], expert[1::2]) if is_gpt_oss else expert.chunk(2)
                parts = {"down": expert} if stack[2] == "down" else {"gate": gate, "up": up}
                plain |= {f"{stack[1]}.{number}.{key}_proj.{kind}": part.contiguous() for key, part in parts.items()}
        else:
            plain[name] = tensor
    return plain


def gradients(model, loss):
    """By their plain names. This spends the model."""
    loss.backward()
    for buffer in model.state_dict(keep_vars=True).values():
        buffer.data = torch.zeros_like(buffer) if buffer.grad is None else buffer.grad
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in plain_weights(folder).items()}


def random_batch(lengths=((5, 7), (5, 1), (5, 12), (1, 2), (9, 60), (9, 3), (3, 20), (14, 9)), seed=0):
    """From (prompt, response) lengths. Prompts of one length are the same, and make a group."""
    generator = torch.Generator().manual_seed(seed)
    prompts = {size: torch.randint(VOCAB, (size,), generator=generator) for size, _ in lengths}
    responses = [torch.randint(VOCAB, (size,), generator=generator) for _, size in lengths]
    batch = Batch.from_sequences([prompts[size] for size, _ in lengths], responses, [size for size, _ in lengths])
    return batch.with_sequence_fields(advantages=torch.randn(len(batch), generator=generator))


def random_tree(seed, sequences=12):
    """Each sequence leaves an earlier one anywhere: after a token, in a response, at its end, or not at all."""
    chance = random.Random(seed)
    rows = [[chance.randrange(VOCAB) for _ in range(length)] for length in (90, 7)]
    while len(rows) < sequences:
        earlier = chance.choice([rows[0], rows[-1], chance.choice(rows)])
        kept = chance.choice([1, 2, chance.randint(2, len(earlier)), *[len(earlier)] * 2, len(earlier) * 3 // 4 + 1])
        added = chance.choice([0 if kept > 1 else 1, 1, 2, 3, 20])
        rows.append(earlier[:kept] + [chance.randrange(VOCAB) for _ in range(added)])
    chance.shuffle(rows)
    batch = Batch(
        tokens=torch.tensor([token for row in rows for token in row], dtype=torch.int32),
        is_response=torch.tensor([place > 0 and chance.random() < 0.5 for row in rows for place in range(len(row))]),
        lengths=torch.tensor([len(row) for row in rows]),
        groups=torch.arange(sequences),
    )
    return batch.with_sequence_fields(advantages=torch.tensor([chance.gauss(0, 1) for _ in rows]))


def distinct_inputs(batch):
    rows = [tuple(ids.tolist()) for ids in batch.tokens.split(batch.lengths.tolist())]
    return len({row[:length] for row in rows for length in range(1, len(row))})


def plain_loss(scores, batch):
    return -batch.spread(batch["advantages"]) * scores.logprobs


def assert_same_tensors(actual, expected, tolerance):
    """Each tensor's error, over its own norm, is within the tolerance."""
    assert actual.keys() == expected.keys()
    errors = {
        name: ((actual[name] - wanted).norm() / wanted.norm().clamp(min=1e-12)).item()
        for name, wanted in expected.items()
    }
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, str(wrong)
