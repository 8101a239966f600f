"""Small files laid out as those of mlagents-learn, with random weights."""

import json
from collections import OrderedDict

import torch
from onnx import TensorProto, helper

STEP = 700
SENSOR = "observation_encoder.processors"


def linear(name, inputs, outputs, *kernel):
    weight = torch.randn(outputs, inputs, *kernel) / (inputs * 64 if kernel else inputs) ** 0.5
    return {f"{name}.weight": weight, f"{name}.bias": torch.randn(outputs) / 4}


def prefixed(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def encoders(sizes, normalize=True):
    """Each sensor's tensors are listed twice."""
    tensors = {}
    for index, size in enumerate(sizes if normalize else ()):
        tensors[f"{index}.normalizer.normalization_steps"] = torch.tensor(STEP)
        tensors[f"{index}.normalizer.running_mean"] = torch.randn(size)
        tensors[f"{index}.normalizer.running_variance"] = STEP * (1 + torch.rand(size))
    return prefixed(SENSOR, tensors) | prefixed("processors", tensors)


def body(sizes, extra=0, normalize=True, width=16):
    return (
        encoders(sizes, normalize)
        | linear("_body_endoder.seq_layers.0", sum(sizes) + extra, width)
        | linear("_body_endoder.seq_layers.2", width, width)
    )


def policy(layers, sensors=1, branches=(), squashed=False, width=16):
    """With two continuous actions."""
    gaussian = linear("mu", width, 2)
    if squashed:
        gaussian |= linear("log_sigma", width, 2)
    else:
        gaussian = {"log_sigma": torch.randn(1, 2) / 4, **gaussian}
    tensors = OrderedDict(version_number=torch.tensor([3.0]), memory_size_vector=torch.zeros(1))
    tensors |= prefixed("network_body", layers)
    tensors |= prefixed("action_model._continuous_distribution", gaussian)
    for index, size in enumerate(branches):
        tensors |= linear(f"action_model._discrete_distribution.branches.{index}", width, size)
    tensors._metadata = {f"network_body.processors.{i}": {"version": 1} for i in range(sensors)}
    return tensors


def value_heads(signals, width=16):
    heads = (linear(f"value_heads.value_heads.{signal}", width, 1) for signal in signals)
    return {name: tensor for head in heads for name, tensor in head.items()}


def critic(signals, extra=0):
    return prefixed("network_body", body([8], extra)) | value_heads(signals)


def group_critic(signals):
    layers = {"_current_max_agents": torch.tensor(3)} | encoders([8])
    layers |= linear("obs_encoder.self_ent_encoder.seq_layers.0", 8, 16)
    layers |= linear("obs_action_encoder.self_ent_encoder.seq_layers.0", 10, 16)
    for part in ("q", "k", "v", "out"):
        layers |= linear(f"self_attn.fc_{part}", 16, 16)
    for place in (0, 2):
        layers |= linear(f"linear_encoder.seq_layers.{place}", 16, 16)
    return prefixed("network_body", layers) | value_heads(signals, 17)


def reward_modules():
    """Curiosity and RND, with normalised encoders of 16 units."""
    curiosity = (
        prefixed("_state_encoder", body([8]))
        | linear("inverse_model_action_encoding.0.seq_layers.0", 32, 256)
        | linear("continuous_action_prediction", 256, 2)
        | linear("forward_model_next_state_prediction.0.seq_layers.0", 18, 256)
        | linear("forward_model_next_state_prediction.1", 256, 16)
    )
    rnd = {f"Module:RND-{part}": prefixed("_encoder", body([8])) for part in ("pred", "target")}
    return {"Module:Curiosity": curiosity, **rnd}


def gail_module():
    """With use_vail and use_actions."""
    bottleneck = {"_z_sigma": torch.rand(128), "_beta": torch.tensor(0.25)}
    layers = linear("_z_mu_layer", 16, 128) | linear("_estimator.0", 128, 1)
    return {"Module:GAIL": bottleneck | prefixed("encoder", body([8], extra=3)) | layers}


def adam(*modules):
    """Each parameter's mean is a tenth of it, and its square a hundredth of its square."""
    parameters = [
        (name, tensor)
        for module in modules
        for name, tensor in module.items()
        if ".normalizer." not in name
    ]
    state = {
        index: {"step": 40, "exp_avg": tensor / 10, "exp_avg_sq": tensor**2 / 100}
        for index, (name, tensor) in enumerate(parameters)
        if name.endswith(("weight", "bias", "log_sigma"))
    }
    return {"state": state, "param_groups": [{"params": list(range(len(parameters)))}]}


def ball_modules(trainer="ppo", signals=("extrinsic",)):
    """For `scene:ball` under the small config of `tests.support.runs`."""
    actor = policy(body([8]), squashed=trainer == "sac")
    if trainer == "shared":
        actor |= value_heads(signals)
        return {
            "Policy": actor,
            "Optimizer:critic": actor,
            "Optimizer:value_optimizer": adam(actor),
        }
    if trainer == "poca":
        value = group_critic(signals)
        return {"Policy": actor, "Optimizer:critic": value, "Optimizer:adam": adam(actor, value)}
    value = critic(signals)
    if trainer == "ppo":
        both = adam(actor, value)
        return {"Policy": actor, "Optimizer:critic": value, "Optimizer:value_optimizer": both}
    twins = prefixed("q1_network", critic(signals, 2)) | prefixed("q2_network", critic(signals, 2))
    return {
        "Policy": actor,
        "Optimizer:q_network": twins,
        "Optimizer:value_network": value,
        "Optimizer:target_network": critic(signals),
        "Optimizer:policy_optimizer": adam(actor),
        "Optimizer:value_optimizer": adam(twins, value),
    }


def write_checkpoint(path, modules, step=STEP):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(
        {**modules, "global_step": {"_GlobalSteps__global_step": torch.tensor([step])}}, path
    )
    return path


def write_model(path, shapes, nodes=(), weights=()):
    """Only as much of a model as tells its sensors."""
    inputs = [
        helper.make_tensor_value_info(f"obs_{index}", TensorProto.FLOAT, ["batch", *shape])
        for index, shape in enumerate(shapes)
    ]
    graph = helper.make_graph(nodes, "model", inputs, [], weights)
    path.write_bytes(helper.make_model(graph).SerializeToString())


def write_run(run, modules=None):
    """A finished run of `Ball`, with a rating and with the parameter `level` in its lesson 1."""
    modules = modules or ball_modules()
    for name, step in (("Ball-90", 90), (f"Ball-{STEP}", STEP), ("checkpoint", STEP)):
        write_checkpoint(run / "Ball" / f"{name}.pt", modules, step)
    for name in ("Ball/Ball-90", f"Ball/Ball-{STEP}", "Ball"):
        write_model(run / f"{name}.onnx", [(8,)])
    status = {
        "Ball": {"elo": 1301.5, "checkpoints": [{"steps": 90}, {"steps": STEP}]},
        "level": {"lesson_num": 1},
        "metadata": {"stats_format_version": "0.3.0", "mlagents_version": "1.1.0"},
    }
    (run / "run_logs").mkdir(exist_ok=True)
    (run / "run_logs/training_status.json").write_text(json.dumps(status))
    (run / "run_logs/timers.json").write_text("{}")
    (run / "run_logs/Player-0.log").write_text("Unity's log")
    (run / "Ball/events.out.tfevents.1700000000.HOST.1.0").write_bytes(b"curves")
    (run / "configuration.yaml").write_text("behaviors: {Ball: {trainer_type: ppo}}")
    return run
