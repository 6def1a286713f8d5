import inspect
import json

import pytest

from nemo_rl_mg.commands.check_model import check, small
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import untested
from nemo_rl_mg.models.configs import ModelConfig
from nemo_rl_mg.resolve import recipe as resolving
from tests.support import runs, sweep
from tests.support.ranks import run_ranks

ROWS = {row["model_type"]: row for row in sweep.stored_rows()}
OVERRIDE = "model.config_overrides"
LINEAR = f"{OVERRIDE}.rope_parameters={{rope_type: linear, factor: 4.0}}"
YARN = f"{OVERRIDE}.rope_parameters={{rope_type: yarn, factor: 4.0}}"
LLAMA3 = (
    f"{OVERRIDE}.rope_parameters={{rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, "
    "original_max_position_embeddings: 8192}"
)

# What `resolve` says of each, and what the check finds if it is let through.
WRONG = [
    ("beam", [f"{OVERRIDE}.final_logit_softcapping=null"], "two layers of each", "fails: IndexError"),
    ("deepseek_v4", [], "two layers of each", "fails"),
    ("exaone4", [YARN], 'rope_type "yarn"', "differs: log-probs"),
    ("exaone4", [f"{OVERRIDE}.rms_norm_eps=1e-3"], "rms_norm_eps", "differs: log-probs"),
    ("exaone_moe", [LINEAR], 'rope_type "linear"', "differs: log-probs"),
    ("falcon_h1", [], "hidden states", "fails"),
    ("gemma3_text", [f"{OVERRIDE}.rms_norm_eps=1e-3"], "rms_norm_eps", "differs: log-probs"),
    ("hy_v3", [LLAMA3], 'rope_type "llama3"', "differs: log-probs"),
    ("mimo_v2_flash", [], "swa_rope_theta", "fails: AttributeError"),
    ("olmoe", [LINEAR], 'rope_type "linear"', "differs: log-probs"),
    ("olmoe", [f"{OVERRIDE}.clip_qkv=0.5"], "clip_qkv", "differs: log-probs"),
]


def default_config(model_type):
    return sweep.default_config(ROWS[model_type]["architecture"], model_type)


def verdict_of(model_type, *overrides):
    return sweep.check(ROWS[model_type]["architecture"], model_type, *overrides)


def resolve_for_gpus(folder, config, *overrides):
    (folder / "config.json").write_text(json.dumps(config))
    return resolving.resolve(load_recipe({"model": {"name": str(folder)}}, overrides), here=False)


def test_a_tested_family_agrees():
    verdict = verdict_of("gpt_oss")
    assert verdict.kind == "agrees" and verdict.details.count("pass") == 3


def test_a_window_that_is_one_token_too_long_is_found_with_its_layer():
    verdict = verdict_of("gpt_oss", "model.megatron.window_size=[16, 0]")
    assert verdict.kind == "differs" and "log-probs" in verdict.reason and "from layer 1 of 4 on" in verdict.reason


def test_a_wrong_gradient_is_found_where_the_log_probs_are_right():
    verdict = verdict_of("qwen3_moe", "model.megatron.moe_z_loss_coeff=0.1")
    assert verdict.kind == "differs" and "pass  log-probs" in verdict.details
    assert verdict.reason.startswith("gradients") and "most in model.layers." in verdict.reason


def test_a_wrong_export_is_found(monkeypatch):
    with_megatron = check.with_megatron

    def then_spoil_the_export(layer_spec, measure, recipe, folder):
        with_megatron(layer_spec, measure, recipe, folder)
        file = folder / "weights/config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.01}))

    monkeypatch.setattr(check, "with_megatron", then_spoil_the_export)
    verdict = verdict_of("llama")
    assert verdict.kind == "differs" and verdict.reason.startswith("export")


def test_an_error_in_the_worker_comes_with_its_traceback():
    verdict = verdict_of("llama", "model.megatron.kv_channels=16")
    assert verdict.kind == "fails" and "Traceback" in verdict.details


def test_no_tensor_of_the_small_model_has_one_value_throughout(tmp_path):
    from safetensors.torch import load_file

    small.write_model(tmp_path, small.shrink(ModelConfig(default_config("nemotron_h"), {})))
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors and not [name for name, tensor in tensors.items() if len(tensor.unique()) == 1]


def test_an_untested_family_keeps_its_pattern_up_to_the_last_kind_of_layer():
    config = small.shrink(ModelConfig(default_config("gemma3_text"), {}))
    assert config["layer_types"] == 5 * ["sliding_attention"] + ["full_attention"]


def test_a_config_that_cannot_be_made_small_is_not_blamed(monkeypatch):
    monkeypatch.setattr(small, "MOST_PARAMETERS", 1000)
    assert str(verdict_of("llama")).startswith("not checked: its config can't be made small: it still has")


def test_a_model_with_towers_of_an_untested_family_is_not_checked():
    verdict = sweep.check("Qwen3VLForConditionalGeneration", "qwen3_vl")
    assert verdict.kind == "not checked" and "towers" in verdict.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["parallel.tensor=2"], "parallel.tensor plays no part"), ([], "no readable config.json")],
)
def test_a_wrong_argument_is_an_error_and_no_verdict(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        check.check_model(str(tmp_path), arguments)


@pytest.mark.parametrize(("model_type", "overrides", "cause", "found"), WRONG)
def test_an_untested_model_that_would_go_wrong_is_refused_with_the_cause(tmp_path, model_type, overrides, cause, found):
    with pytest.raises(InputError, match=cause):
        resolve_for_gpus(tmp_path, default_config(model_type), *overrides)


@pytest.mark.parametrize(
    ("architecture", "model_type", "cause"),
    [
        ("MixtralForCausalLM", "mixtral", "has no mapping for the architectures .'MixtralForCausalLM'."),
        ("Gemma3ForConditionalGeneration", "gemma3", "hidden states"),
        ("MiMoForCausalLM", "mimo", "own code is never run"),
    ],
)
def test_a_model_that_no_worker_could_run_is_refused(tmp_path, architecture, model_type, cause):
    with pytest.raises(InputError, match=cause):
        resolve_for_gpus(tmp_path, sweep.default_config(architecture, model_type))


@pytest.mark.parametrize("model_type", ROWS)
def test_the_table_says_refused_of_just_those_that_are(tmp_path, model_type):
    row = ROWS[model_type]
    assert row["verdict"] not in ("differs", "fails"), "Refuse it, in models/untested.py."
    try:
        resolve_for_gpus(tmp_path, default_config(model_type))
    except InputError as error:
        assert (row["verdict"], f"model.name: {row['reason']}") == ("refused", str(error))
    else:
        assert row["verdict"] != "refused"


def test_the_lists_of_architectures_are_those_of_the_bridge():
    def of_the_bridge():
        from megatron.bridge.models.conversion import auto_bridge, model_bridge
        from transformers import CONFIG_MAPPING
        from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

        takes_it = {}
        for source, model in model_bridge.stream_weights_megatron_to_hf._exact_types:
            parameters = inspect.signature(model.forward).parameters.values()
            takes_it[getattr(source, "__name__", source)] = any(
                each.name == "output_processor" or each.kind is each.VAR_KEYWORD for each in parameters
            )
        takes_it |= {alias: takes_it[name] for alias, name in auto_bridge.HF_ARCHITECTURE_ALIASES.items()}
        return takes_it, set(CONFIG_MAPPING.keys()) - set(CONFIG_MAPPING_NAMES)

    ((takes_it, model_types),) = run_ranks(1, of_the_bridge)
    listed = dict.fromkeys(untested.WITH_OUTPUT_PROCESSOR.split(), True)
    listed |= dict.fromkeys(untested.WITHOUT_OUTPUT_PROCESSOR.split(), False)
    assert listed == takes_it
    assert set(untested.MODEL_TYPES_OF_THE_BRIDGE) == model_types


def test_the_table_has_a_row_for_each_architecture():
    rows = [(row["architecture"], row["model_type"]) for row in sweep.stored_rows()]
    assert rows == sweep.models(), "Run tools/sweep-families."


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "overrides", "cause", "found"), WRONG)
def test_each_refusal_is_still_needed(monkeypatch, model_type, overrides, cause, found):
    monkeypatch.setattr(resolving, "check_features", lambda config: None)
    verdict = verdict_of(model_type, *overrides)
    assert f"{verdict.kind}: {verdict.reason}".startswith(found)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "nemotron_h", "kimi_k25", "olmoe", "exaone4", "qwen4_exp_text"])
def test_a_row_of_the_table_comes_out_the_same_again(model_type):
    row = ROWS[model_type]
    assert sweep.row_of(row["architecture"], model_type, verdict_of(model_type)) == row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "status", "last_line"),
    [
        (["model.layer_spec=transformer_engine"], 0, "agrees: within 1e-04 of `transformers`, with Transformer Engine"),
        (["model.megatron.layernorm_epsilon=0.01"], 1, "differs: log-probs"),
        ([f"{OVERRIDE}.rope_parameters={{rope_type: dynamic, factor: 2.0}}"], 2, "refused: its config.json has rope_t"),
    ],
)
def test_the_command_prints_its_verdict_and_nothing_else(tmp_path, overrides, status, last_line):
    (tmp_path / "config.json").write_text(json.dumps(default_config("qwen3")))
    result = runs.command("check-model", tmp_path, *overrides, status=status)
    lines = result.stdout.splitlines()
    assert lines[-1].startswith(last_line) and len(lines) <= 5 and not result.stderr
