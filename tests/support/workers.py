"""Drives a real policy worker from inside its rank, and reads its gradient."""

import torch

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.policy import microbatch
from nemo_rl_mg.policy.messages import NO_FILTER
from nemo_rl_mg.resolve.recipe import resolve
from tests.support import oracle
from tests.support.ranks import run_ranks


def recipe_for(folder, layout="", *overrides, here=True):
    """`layout` is like "tensor=2 data=2 train.packing=false"."""
    sizes = dict(item.split("=") for item in layout.split())
    ranks = int(sizes.pop("data", 1))
    for name in ("tensor", "pipeline", "context"):
        ranks *= int(sizes.get(name, 1))
    settings = [f"{key if '.' in key else 'parallel.' + key}={value}" for key, value in sizes.items()]
    base = {
        "model": {"name": str(folder)},
        "cluster": {"device": "cpu", "devices_per_node": ranks},
        "train": {"tokens_per_microbatch": 48},
    }
    return resolve(load_recipe(base, [*settings, *overrides]), here)


def gpu_recipe_for(folder, layer_spec, layout="", *overrides):
    """For a GPU, simulated or real, with no generator."""
    settings = ["cluster.device=cuda", f"model.layer_spec={layer_spec}", "generation.replay_routes=false"]
    return recipe_for(folder, layout, *settings, *overrides, here=False)


class Rank:
    def __init__(self, recipe, role="policy"):
        from nemo_rl_mg.policy.worker import PolicyWorker

        self.recipe, self.worker = recipe, PolicyWorker(recipe, role)

    def share(self, batch):
        if "loss_weights" not in batch:
            tokens = len(batch.sequence_of_token)
            batch = batch.with_token_fields(loss_weights=torch.ones(tokens) / tokens)
        bins = microbatch.plan(batch, self.recipe, self.worker.model.shape)[self.worker.shard().dp_rank]
        return [batch.select(torch.tensor(bin_, dtype=torch.long)) for bin_ in bins]

    def logprobs(self, batch, reference=False, unfiltered=False):
        share = self.share(batch.with_token_fields(slot=torch.arange(batch.response_tokens)))
        options = NO_FILTER if reference or unfiltered else {}
        scores, result = self.worker.scores(share, reference, options), torch.zeros(batch.response_tokens)
        if scores is not None:
            result[torch.cat([part["slot"] for part in share])] = scores.logprobs
        result = result.to(self.worker.device)
        torch.distributed.all_reduce(result)
        return result.cpu()

    def update(self, batch, loss=oracle.plain_loss, **scoring):
        result = self.worker.update(self.share(batch), loss, scoring)
        return result.metrics | {"sums": result.sums}

    def computed_tokens(self, batch):
        """In an update, on all ranks."""
        tokens = torch.tensor([self.update(batch)["sums"].get("computed_tokens", 0)]).double().to(self.worker.device)
        torch.distributed.all_reduce(tokens)
        return tokens.item()

    def weights(self):
        """By the bridge's own export, which shares no code with our import, export and sync."""
        self.worker.optimizer.finish_parameter_sync()
        exported = self.worker.model.export_weights(self.worker.optimizer.read)
        return {name: tensor.to("cpu", copy=True) for name, tensor in exported}

    def gradients(self, batch, loss=oracle.plain_loss, **scoring):
        """Those that the optimizer would step with, by their names in a checkpoint."""
        self.worker.backward(self.share(batch), loss, scoring)
        if self.recipe.parallel.fully_sharded:
            return self._sharded_gradients()
        for chunk in self.worker.optimizer.chunks:
            for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
                group = buffer.data_parallel_group
                for bucket in buffer.buckets:  # each rank has the sum of only its own share
                    mine = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                    torch.distributed.all_gather_into_tensor(bucket.grad_data, mine, group)
        tensors = {
            tensor: tensor.data
            for chunk in self.worker.model.chunks
            for tensor in chunk.state_dict(keep_vars=True).values()
            if torch.is_tensor(tensor)
        }
        for tensor in tensors:
            tensor.data = getattr(tensor, "main_grad", torch.zeros_like(tensor)).to(tensor.dtype)
        model = self.worker.model
        if model.adapters:
            result = model.adapters.factors()
        else:
            result = {name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in model.export_weights()}
        for tensor, data in tensors.items():
            tensor.data = data
        return result

    def _sharded_gradients(self):
        optimizer = self.worker.optimizer
        optimizer.finish_parameter_sync()

        def read(parameter):
            if (master := optimizer._masters.get(parameter)) is None:
                return torch.zeros_like(parameter)
            piece = torch.zeros_like(master._local_tensor) if master.grad is None else master.grad._local_tensor
            return optimizer._whole(parameter, piece)

        if self.worker.model.adapters:
            return self.worker.model.adapters.factors(read)
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.worker.model.export_weights(read)}


def on_ranks(recipe, function, role="policy"):
    """What `function(rank)` gives on the first rank. A recipe for GPUs gets simulated ones."""
    machine = {
        "device": "cpu" if recipe.cluster.device == "cpu" else "simulated",
        "layer_spec": recipe.model.layer_spec,
    }
    return run_ranks(recipe.trainer_ranks, lambda: function(Rank(recipe, role)), **machine)[0]
