"""Reads an example's image or sound, in the form that a model's processor takes."""

import io
from typing import Any

from parallelx.data.examples import Example
from parallelx.errors import UserError, first_line
from parallelx.utils.extras import import_extra


def read_image(example: Example, channels: int) -> Any:
    """The image upright, in grey or in RGB."""
    from PIL import Image, ImageOps

    try:
        with Image.open(_file(example)) as image:
            # A camera leaves a photo on its side, with a note of how to turn it.
            return ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")
    except Exception as error:
        raise _unreadable(example, error) from error


def read_audio(example: Example, sampling_rate: int) -> Any:
    """The samples in one channel, at this rate."""
    soundfile, soxr = (import_extra(name, "media", "Reading audio files") for name in ("soundfile", "soxr"))
    try:
        samples, rate = soundfile.read(_file(example), dtype="float32", always_2d=True)
    except Exception as error:
        raise _unreadable(example, error) from error
    samples = samples.mean(1)
    return samples if rate == sampling_rate else soxr.resample(samples, rate, sampling_rate)


def _file(example: Example) -> Any:
    return io.BytesIO(example.media) if isinstance(example.media, bytes) else example.media


def _unreadable(example: Example, error: Exception) -> UserError:
    return UserError(f"{example.where}: the file cannot be read ({first_line(error)}). Replace or remove it.")
