"""The frames of a video file, one at a time. Every fault is a ValueError that names the file."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from rlsys.utils.imports import import_extra

SUFFIXES = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
# Under any name, a playlist would have FFmpeg open other files and addresses.
_ONLY_PLAIN_VIDEO = {"protocol_whitelist": "file", "format_whitelist": "avi,gif,matroska,webm,mov,mp4"}
_ROUNDING = 1e-3  # seconds; Matroska stores times to this
_GIF_END = b";"


@dataclass(frozen=True)
class _Frame:
    time: float  # in seconds, at which it begins to be shown
    duration: float
    decoded: Any

    def picture(self) -> Image.Image:
        """Returns it in RGB, and turned as a player would."""
        picture = Image.fromarray(self.decoded.to_ndarray(format="rgb24"))
        return picture.rotate(self.decoded.rotation, expand=True) if self.decoded.rotation else picture


def frame_rate(file: Path) -> float | None:
    """Returns the mean frames a second that the file states, if it does."""
    with _open(file) as (_, stream):
        return float(stream.average_rate) if stream.average_rate else None


def all_frames(file: Path, fps: float | None = None) -> Iterator[Image.Image]:
    """Yields every frame of a video, or with `fps` the one that is shown at each tick of that rate."""
    with _open(file) as (container, stream):
        frames = _whole(file, container, stream)
        yield from (frame.picture() for frame in (frames if fps is None else _at_rate(frames, fps)))


def frames_at(file: Path, times: Sequence[float], tolerance: float) -> Iterator[Image.Image]:
    """Yields the frame that begins at each of the rising `times`, to within `tolerance` seconds."""
    with _open(file) as (container, stream):
        container.seek(int(max(0, times[0] - tolerance) / stream.time_base), stream=stream)
        frames = _decoded(container.demux(stream), stream)
        for time in times:
            frame = next((frame for frame in frames if frame.time >= time - tolerance), None)
            if frame is None or frame.time > time + tolerance:
                raise ValueError(f"it has no frame at {time:.3f} s")
            yield frame.picture()


@contextmanager
def _open(file: Path) -> Iterator[tuple[Any, Any]]:
    """Yields the container and its video stream."""
    av = import_extra("av", "world")
    try:
        with av.open(str(file.absolute()), container_options=_ONLY_PLAIN_VIDEO, metadata_errors="replace") as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ValueError("it has no video that can be decoded")
            stream.codec_context.options = {"err_detect": "explode"}  # or a decoder would paint over the damage
            yield container, stream
    except (av.FFmpegError, ValueError) as error:
        raise ValueError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def _decoded(packets: Iterable[Any], stream: Any) -> Iterator[_Frame]:
    usual_duration = 1 / float(stream.average_rate or stream.guessed_rate or 25)
    time = 0.0
    for packet in packets:
        for frame in packet.decode():
            if packet.is_corrupt or frame.is_corrupt:
                raise ValueError(f"it is damaged at about {time:.2f} s")
            duration = float(frame.duration * stream.time_base) if frame.duration else usual_duration
            time = time if frame.time is None else frame.time
            yield _Frame(time, duration, frame)
            time += duration


def _whole(file: Path, container: Any, stream: Any) -> Iterator[_Frame]:
    """Yields all frames. FFmpeg passes over damage and stops where a file was cut, so this checks for both."""
    reached = 0.0  # by any stream, since sound may outlast the picture

    def video_packets() -> Iterator[Any]:
        nonlocal reached
        for packet in container.demux():
            if packet.pts is not None:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                yield packet

    duration = 0.0
    with _demuxer_errors(container) as errors:
        for frame in _decoded(video_packets(), stream):
            duration = frame.duration
            yield frame
    if errors:
        raise ValueError(f"it is damaged: {errors[0]}")
    stated = (container.duration or 0) / 1e6
    if container.format.name == "avi":  # whose duration FFmpeg shrinks with the file
        stated = max(stated, float(stream.frames * stream.time_base))
    if reached < stated - 1.5 * duration - _ROUNDING:
        raise ValueError(f"it is cut short, at {reached:.2f} of {stated:.2f} s")
    if container.format.name == "gif" and not _tail(file).rstrip(b"\0\r\n").endswith(_GIF_END):
        raise ValueError("it is cut short")


@contextmanager
def _demuxer_errors(container: Any) -> Iterator[list[str]]:
    """Yields a list that, after the block, has the errors which the container's reader has only logged."""
    logging = import_extra("av.logging", "world")
    level = logging.get_level()
    errors: list[str] = []
    logging.set_level(logging.ERROR)
    logging.set_skip_repeated(False)
    try:
        with logging.Capture() as lines:
            yield errors
    finally:
        logging.set_level(level)
    errors += [message.strip() for _, name, message in lines if name == container.format.name]


def _at_rate(frames: Iterable[_Frame], fps: float) -> Iterator[_Frame]:
    """Yields the frame that is shown at each tick, counted from the first frame."""
    shown = None
    start = 0.0
    ticks = 0

    def ticks_before(time: float) -> int:
        return math.ceil((time - start - _ROUNDING) * fps)

    for frame in frames:
        if shown is None:
            start = frame.time
        else:
            yield from (shown for _ in range(ticks, ticks_before(frame.time)))
            ticks = max(ticks, ticks_before(frame.time))
        shown = frame
    if shown is not None:
        yield from (shown for _ in range(ticks, ticks_before(shown.time + shown.duration)))


def _tail(file: Path) -> bytes:
    with file.open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 1024))
        return stream.read()
