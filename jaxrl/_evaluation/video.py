"""Encodes RGB frames, each of which lasts for `seconds`, as a GIF or an MP4."""

import fractions
import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrl._utils.errors import import_extra

SHORTEST_FRAME = 0.02  # Browsers slow down a GIF whose frames are shorter.
_BT601 = 6  # FFmpeg's number for the colours that it converts to. Players would have to guess.


def gif(frames: Iterable[np.ndarray], seconds: float) -> bytes:
    from PIL import Image

    pictures = [
        Image.fromarray(x).quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
        for x in frames
    ]
    # A GIF counts in hundredths of a second. The last picture stays, to mark the end.
    starts = 10 * np.round(100 * seconds * np.arange(len(pictures))).astype(int)
    durations = [*np.diff(starts).tolist(), 1000]
    file = io.BytesIO()
    pictures[0].save(
        file, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0
    )
    return file.getvalue()


def mp4(frames: Iterable[np.ndarray], seconds: float) -> bytes:
    """H.264 in yuv420p, which every browser plays."""
    av = import_av()
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        rate = 1 / fractions.Fraction(seconds).limit_denominator(10_000)
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20"})
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _BT601
        for number, pixels in enumerate(map(_of_even_size, frames)):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def import_av() -> Any:
    return import_extra("av", "video", "Saving an MP4")


def _of_even_size(pixels: np.ndarray) -> np.ndarray:
    """In yuv420p, each square of four pixels shares a colour."""
    height, width, _ = pixels.shape
    return np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
