"""Where a recording has its images' channels. The file does not say which package wrote it."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tiltyard.settings.game import ImageOrder
from tiltyard.specs import Array, ObservationSpec
from tiltyard.unity.messages import COMPRESSION_PNG, Message, unpack_shape
from tiltyard.unity.png import PngError, image_size
from tiltyard.unity.sensors import ImageLayout, declares_channels_last

logger = logging.getLogger(__name__)

_CLEARLY_SMOOTHER = 0.9


def recorded_layout(
    samples: Sequence[Message],  # one sensor's observations, from all over the recording
    label: str,
    live: ObservationSpec | None,
    image_order: ImageOrder,
) -> ImageLayout:
    first = samples[0]
    shape = unpack_shape(first.shape)
    if len(shape) != 3 or min(shape) < 1:
        return ImageLayout(declared_last=False, written_last=False)
    declared_last = _declared_last(first, shape, live)
    if declared_last or first.compression == COMPRESSION_PNG or shape[0] == 1:
        return ImageLayout(declared_last, written_last=declared_last)
    if image_order is not ImageOrder.AUTO:
        return ImageLayout(declared_last, written_last=image_order is ImageOrder.HWC)
    return ImageLayout(declared_last, written_last=_looks_written_last(samples, shape, label))


def _declared_last(first: Message, shape: tuple[int, ...], live: ObservationSpec | None) -> bool:
    declared_last = declares_channels_last(first)
    if declared_last is not None:
        return declared_last
    if len(set(shape)) > 1:  # a cube fits either order
        with suppress(PngError):  # the sensor's reader reports a damaged one
            return image_size(first.png) != shape[1:]
        if live is not None:
            return live.shape != shape
    return True  # as did every package that gave no dimension properties


def _looks_written_last(samples: Sequence[Message], shape: tuple[int, ...], label: str) -> bool:
    """Packages 3.0.0 to 4.0.0 write channels last, and later ones first, under the same shape.

    Neighbouring pixels are alike, so the right order gives the smoother picture.
    """
    channels, height, width = shape
    size = 4 * math.prod(shape)
    data = b"".join(sample.floats.data for sample in samples if len(sample.floats.data) == size)
    if not data:
        return False  # the sensor's reader reports the wrong size
    values = np.frombuffer(data, np.float32)
    as_first = _roughness(values.reshape(-1, channels, height, width))
    as_last = _roughness(values.reshape(-1, height, width, channels).transpose(0, 3, 1, 2))
    if as_first < _CLEARLY_SMOOTHER * as_last:
        return False
    if not as_last < _CLEARLY_SMOOTHER * as_first:
        logger.warning(
            "In %s, the pixels do not show in which order they were written. They are read as "
            "packages 3.0.0 to 4.0.0 write them. For a later package, train with "
            "--image-order chw.",
            label,
        )
    return True


def _roughness(images: Array) -> float:
    with np.errstate(all="ignore"):
        return sum(float(np.abs(np.diff(images, axis=axis)).sum()) for axis in (2, 3))
