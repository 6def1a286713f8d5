"""The process that builds models on the meta device. It answers each request with an `Architecture` or an error."""

import json
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from nemo_rl_mg.compat import simulated_gpu
from nemo_rl_mg.compat.meta_device import MetaWeights, absent_world
from nemo_rl_mg.config import ResolvedRecipe, load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.files import write_text
from nemo_rl_mg.models import runtime
from nemo_rl_mg.models.configs import config_of, shape_of
from nemo_rl_mg.processes import die_with_parent
from nemo_rl_mg.resolve.defaults import fill_in
from nemo_rl_mg.resolve.memory.architecture import Architecture
from nemo_rl_mg.resolve.memory.built.process import Request


def serve(connection: Connection, layer_spec: str) -> None:
    device = "cpu" if layer_spec == "portable" else "cuda"
    if device == "cuda":  # where this runs, on a laptop or a login node, there may be no Transformer Engine
        simulated_gpu.install(1)
    runtime.prepare(device, layer_spec)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        reply: Architecture | InputError
        try:
            reply = _build(request, device, layer_spec)
        except Exception as error:  # the bridge's models raise all kinds
            where = "on a simulated GPU, which has no mamba-ssm" if device == "cuda" else "on the meta device"
            reason = " ".join(str(error).removeprefix("model.name: ").split()) or type(error).__name__
            reply = InputError(f"model.name: a plan can't build it {where}. {reason}")
        connection.send(reply)


def _build(request: Request, device: str, layer_spec: str) -> Architecture:
    # These import Megatron, which must be prepared first.
    from nemo_rl_mg.models.bridging import open_bridge
    from nemo_rl_mg.models.building import build_chunks
    from nemo_rl_mg.resolve.memory.built.layers import read_architecture

    with tempfile.TemporaryDirectory() as folder:
        write_text(Path(folder, "config.json"), json.dumps(request.config))
        recipe = _recipe(folder, request.has_mtp, device, layer_spec)
        config = config_of(recipe.model)
    with absent_world(0, recipe.trainer_ranks), runtime.parallel_state(recipe.parallel), MetaWeights():
        (chunk,) = build_chunks(open_bridge(config), recipe, config)
    return read_architecture(chunk)


def _recipe(folder: str, has_mtp: bool, device: str, layer_spec: str) -> ResolvedRecipe:
    """Its first rank has every tensor whole, but only one expert of each layer, which makes it quick to build.

    It is in bfloat16, so that the weights stand out which are float32 in any model.
    """
    model = {"name": folder, "dtype": "bfloat16", "layer_spec": layer_spec, "train_mtp": has_mtp}
    recipe = load_recipe({"model": model})
    ranks = shape_of(recipe).experts or 1
    overrides = [f"cluster.device={device}", f"cluster.devices_per_node={ranks}", f"parallel.expert={ranks}"]
    return fill_in(load_recipe(recipe, overrides), here=False)


if __name__ == "__main__":
    die_with_parent()  # or with the thread that started it, as when a run's warning has been given
    serve(Connection(int(sys.argv[1])), sys.argv[2])
