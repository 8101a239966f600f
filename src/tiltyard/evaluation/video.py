"""Recording pictures as a GIF or an MP4 file."""

import logging
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from tiltyard.errors import SettingsError
from tiltyard.files import writing
from tiltyard.plugins import require_installed
from tiltyard.specs import Array

logger = logging.getLogger(__name__)

FRAMES_PER_SECOND = 25
LONGEST_GIF = 1000  # frames, all of which Pillow needs in memory

Picture = Callable[[], Array]  # gives uint8 [H, W, 3]; not called when the video is full


class _Gif:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._frames: list[Image.Image] = []
        self._is_cut = False

    def add(self, picture: Picture) -> None:
        self._is_cut = len(self._frames) == LONGEST_GIF
        if not self._is_cut:
            image = Image.fromarray(picture())
            self._frames.append(image.quantize(method=Image.Quantize.FASTOCTREE))

    def close(self) -> None:
        if self._is_cut:
            logger.warning("The GIF shows the first %d steps. An .mp4 has no limit.", LONGEST_GIF)
        if self._frames:
            first, *rest = self._frames
            milliseconds = 1000 // FRAMES_PER_SECOND
            first.save(self._path, save_all=True, append_images=rest, duration=milliseconds, loop=0)


class _Mp4:
    def __init__(self, path: Path) -> None:
        require_installed("imageio_ffmpeg", "imageio-ffmpeg", "An MP4, unlike a .gif,")
        self._path = path
        self._encoder: Generator[None, Array | None, None] | None = None

    def add(self, picture: Picture) -> None:
        frame = picture()
        # H.264 needs even sides.
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if self._encoder is None:
            from imageio_ffmpeg import write_frames

            size = frame.shape[1], frame.shape[0]
            self._encoder = write_frames(
                self._path, size, fps=FRAMES_PER_SECOND, macro_block_size=2
            )
            next(self._encoder)
        self._encoder.send(np.ascontiguousarray(frame))

    def close(self) -> None:
        if self._encoder:
            self._encoder.close()


_FORMATS: dict[str, type[_Gif | _Mp4]] = {".gif": _Gif, ".mp4": _Mp4}


@contextmanager
def recording(path: Path) -> Iterator[Callable[[Picture], None]]:
    """Yield a function that adds a frame. `path` changes only if the block ends well."""
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise SettingsError(f"--video needs a name that ends in .gif or .mp4, and got {path}.")
    with writing(path) as stream, TemporaryDirectory() as scratch:
        draft = Path(scratch, f"video{suffix}")  # ffmpeg cannot write an MP4 to a stream
        with closing(_FORMATS[suffix](draft)) as video:
            yield video.add
        with draft.open("rb") as finished:
            shutil.copyfileobj(finished, stream)
