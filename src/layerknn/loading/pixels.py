"""Opens image files as people see them."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from layerknn.errors import Error, warn
from layerknn.loading.samples import Sample

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
USUAL_DEPTH = 16


@dataclass
class Depth:
    """The stated range of files with over 8 bits a pixel, and the values that they hold.

    No file says how many of its bits are used, and one dark image proves nothing. The range is
    therefore stated once for all images, and `check` holds it against those read so far.
    """

    bits: int | None = None
    lowest: int = 0
    highest: int = 0

    def narrowed(self, values: np.ndarray) -> Image.Image:
        """An 8-bit image of `values`."""
        self.lowest = min(self.lowest, int(values.min()))
        self.highest = max(self.highest, int(values.max()))
        scaled = (values.astype(np.int64) << 8) >> (self.bits or USUAL_DEPTH)
        return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))

    def check(self) -> None:
        """Warns if the images would be cut off, or nearly black."""
        bits, used = self.bits or USUAL_DEPTH, self.highest.bit_length()
        stated = f"Images are read as {bits}-bit, with values from 0 to {2**bits - 1:,}"
        if self.lowest < 0:
            warn(f"{stated}, but some have negative values, which become black.")
        if used > bits:
            warn(f"{stated}, but some use {used} bits, and turn white. See --bit-depth.")
        elif 0 < used <= bits - 2:
            warn(f"{stated}, but these use only {used} bits, and are dark. See --bit-depth.")


def opened(sample: Sample, depth: Depth | None = None) -> Image.Image:
    """The image upright, as 8-bit RGB, with anything transparent on white."""
    if isinstance(sample.value, Image.Image):  # A made-up one.
        return sample.value
    depth = depth or Depth()
    Image.init()
    try:
        with Image.open(sample.value, formats=[x for x in _FORMATS if x in Image.OPEN]) as file:
            has_16_bits = any(";16B" in str(tile) or ";16L" in str(tile) for tile in file.tile)
            image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its floating-point pixels have no known range")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            image = depth.narrowed(np.asarray(image))
        elif has_16_bits:  # Of a colour, Pillow keeps the upper byte.
            if depth.bits not in (None, USUAL_DEPTH):
                raise ValueError("--bit-depth takes greyscale images; save colours in 8 bits")
            depth.highest = max(depth.highest, 256 * int(np.asarray(image)[..., :3].max()) + 255)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Error(
            f"{sample.place}: cannot read the image ({error}). Replace it or remove it."
        ) from error
