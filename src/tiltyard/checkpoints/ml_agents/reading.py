"""A checkpoint of mlagents-learn, as one of ours. It records no settings, so shapes tell them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.checkpoints.ml_agents.adam import adam_state
from tiltyard.checkpoints.ml_agents.files import STEP_KEY
from tiltyard.checkpoints.ml_agents.layers import Tensors, UnknownLayerError, normalizers_of, under
from tiltyard.checkpoints.ml_agents.names import LARGEST_GROUP, Modules, signals_of, translate
from tiltyard.checkpoints.status import TrainingStatus
from tiltyard.errors import CheckpointError
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.settings.network import MemorySettings, NetworkSettings, VisualEncoder
from tiltyard.specs import ActionSpec, BehaviorSpec

# By the channels and the kernel size of the first convolution.
_ENCODERS = {
    (16, 8): VisualEncoder.SIMPLE,
    (32, 8): VisualEncoder.NATURE_CNN,
    (16, 3): VisualEncoder.RESNET,
    (35, 3): VisualEncoder.MATCH3,
}


def imported(content: Mapping[str, Any], path: Path) -> Checkpoint:
    """`content` is what `torch.load` made of the file. The run's status adds lessons and ELO."""
    status = TrainingStatus(path.absolute().parent.parent / layout.STATUS)
    status.read(quietly=True)
    try:
        modules = _modules(content)
        weights = translate(modules)
        normalizer = normalizers_of(under("network_body.", modules["Policy"]))
        state = {
            "weights": weights,
            "optimizer": adam_state(content, modules),
            "normalizer": normalizer,
            "version": 0,
            "sensors": _sensor_count(content["Policy"]),
        }
        checkpoint = Checkpoint(
            step=max(int(modules["global_step"][STEP_KEY]), 0),
            spec=BehaviorSpec((), _actions(modules["Policy"])),
            trainer_type=_trainer(modules),
            network_settings=_network(under("actor.body.", weights), bool(normalizer)),
            lessons=status.lessons,
            state=state,
            signals=signals_of(modules),
            elo=status.elo(path.absolute().parent.name),
        )
    except UnknownLayerError as error:
        raise CheckpointError(
            f"{path} has the layer {error.args[0]!r}, which the networks of ML-Agents 0.25 to 1.1 "
            "lack. Go on with the trainer that saved it, or train afresh."
        ) from None
    except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is not laid out as the checkpoints of ML-Agents 0.25 to 1.1 are "
            f"({type(error).__name__}). Go on with the trainer that saved it, or train afresh."
        ) from error
    normalizers = {f"the normaliser of sensor {i}": saved for i, saved in normalizer.items()}
    for name, tensor in (weights | normalizers).items():
        if not tensor.isfinite().all():
            raise CheckpointError(
                f"{path} holds numbers that are not finite, in {name}: its training had "
                "diverged. Use an earlier numbered checkpoint."
            )
    return checkpoint


def _modules(content: Mapping[str, Any]) -> Modules:
    modules = {name: dict(entry) for name, entry in content.items() if "param_groups" not in entry}
    for module in modules.values():
        for name, tensor in module.items():
            if not _is_ordinary(name, tensor):
                raise ValueError(name)
    return modules


def _is_ordinary(name: str, tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or tensor.is_complex() or tensor.is_quantized:
        return False
    if "weight" in name.rpartition(".")[2] and (tensor.ndim < 2 or not tensor.numel()):
        return False
    # Strides of zero would let a few bytes stand for any amount of memory.
    return tensor.nbytes <= tensor.untyped_storage().nbytes()


def _trainer(modules: Modules) -> TrainerType:
    if "Optimizer:q_network" in modules:
        return TrainerType.SAC
    is_group = LARGEST_GROUP in modules.get("Optimizer:critic", {})
    return TrainerType.POCA if is_group else TrainerType.PPO


def _actions(policy: Tensors) -> ActionSpec:
    means = policy.get("action_model._continuous_distribution.mu.bias", ())
    branches = under("action_model._discrete_distribution.branches.", policy)
    sizes = (len(branches[f"{index}.bias"]) for index in range(len(branches) // 2))
    return ActionSpec(len(means), tuple(sizes))


def _network(body: Tensors, normalize: bool) -> NetworkSettings:
    """Settings that left no trace, such as an encoder for no image, keep their defaults."""
    widths = [len(t) for name, t in under("layers.", body).items() if name.endswith("bias")]
    if "hyper.bias" in body:
        widths.append(len(body["hyper.bias"]))
    encoder = VisualEncoder.FULLY_CONNECTED if under("images.", body) else VisualEncoder.SIMPLE
    for name, tensor in body.items():
        if name.endswith(".stages.0.weight"):
            encoder = _ENCODERS[len(tensor), tensor.shape[-1]]
    recurrent = body.get("lstm.weight_hh")
    return NetworkSettings(
        normalize=normalize,
        hidden_units=widths[0],
        num_layers=len(widths),
        vis_encode_type=encoder,
        memory=None if recurrent is None else MemorySettings(memory_size=2 * recurrent.shape[1]),
    )


def _sensor_count(policy: Any) -> int | None:
    """torch notes every submodule beside the tensors, even one that has none."""
    submodules = (name.rpartition(".") for name in getattr(policy, "_metadata", ()))
    return sum(parent == "network_body.processors" for parent, _, _ in submodules) or None
