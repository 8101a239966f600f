import pytest

from tiltyard.mlagents_envs.exception import UnityEnvironmentException, UnitySideChannelException
from tiltyard.mlagents_envs.side_channel.engine_configuration_channel import (
    EngineConfigurationChannel,
)
from tiltyard.mlagents_envs.side_channel.float_properties_channel import FloatPropertiesChannel
from tiltyard.mlagents_envs.side_channel.side_channel_manager import SideChannelManager


def test_a_manager_carries_messages_from_one_channel_to_another():
    sender, receiver = FloatPropertiesChannel(), FloatPropertiesChannel()
    sender.set_property("mass", 1.5)
    data = SideChannelManager([sender]).generate_side_channel_messages()

    SideChannelManager([receiver]).process_side_channel_message(data)

    assert receiver.get_property("mass") == 1.5
    with pytest.raises(UnityEnvironmentException, match="frames need"):
        SideChannelManager([receiver]).process_side_channel_message(data[:-1])


def test_a_width_without_a_height_raises_the_error_that_scripts_catch():
    with pytest.raises(UnitySideChannelException, match="Give both"):
        EngineConfigurationChannel().set_configuration_parameters(width=640)
