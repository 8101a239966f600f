"""`reward_signals`: each stream of rewards that a behaviour learns from."""

from typing import Any

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from tiltyard.settings.network import NetworkSettings
from tiltyard.settings.section import Float, Int, Section, Text


class RewardSignal(Section):
    gamma: Float = Field(default=0.99, ge=0, le=1, description="The discount of this stream.")
    strength: Float = Field(default=1.0, description="A factor on its rewards.")
    network_settings: NetworkSettings = Field(
        default=NetworkSettings(),
        description="The signal's own encoder; extrinsic has no use for it.",
    )


class LearnedSignal(RewardSignal):
    learning_rate: Float = Field(default=3e-4, ge=0, description="The constant rate of its model.")
    encoding_size: Int | None = Field(
        default=None, gt=0, description="An old name of hidden_units."
    )

    @model_validator(mode="before")
    @classmethod
    def _encoding_size_is_the_width(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("encoding_size") is not None:
            return {"network_settings": {"hidden_units": keys["encoding_size"]}, **keys}
        return keys


class RNDSignal(LearnedSignal):
    learning_rate: Float = Field(default=1e-4, ge=0, description="The constant rate of its model.")


class GAILSignal(LearnedSignal):
    demo_path: Text = Field(description="A .demo file, or a folder of them.")
    use_actions: bool = Field(default=False, description="The discriminator also sees actions.")
    use_vail: bool = Field(
        default=False, description="Give the discriminator a variational bottleneck."
    )


class RewardSignals(Section):
    extrinsic: RewardSignal | None = None
    curiosity: LearnedSignal | None = None
    rnd: RNDSignal | None = None
    gail: GAILSignal | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _empty_is_ambiguous(cls, keys: Any) -> Any:
        if keys is None:
            raise ValueError("it is empty; indent its keys below it, write {}, or remove it")
        return keys

    @model_serializer(mode="wrap")
    def _only_those_in_use(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: keys for name, keys in serialize(self).items() if keys is not None}

    @property
    def in_use(self) -> dict[str, RewardSignal]:
        return {name: signal for name, signal in self if signal is not None}
