"""Seeded pictures of one shape, with captions that only the picture can tell."""

import random
from collections.abc import Iterator
from itertools import count
from pathlib import Path

_SIZE = 96
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_CORNERS = {"triangle": 3, "square": 4, "circle": 48}
_RADII = {"small": (10, 14), "large": (22, 28)}


def pictures(seed: int, folder: Path) -> Iterator[dict[str, str]]:
    """Each row's picture is drawn into `folder` as the row is asked for."""
    from PIL import Image, ImageDraw

    draw = random.Random(seed)
    for number in count():
        size, colour, shape = (draw.choice(list(options)) for options in (_RADII, _COLOURS, _CORNERS))
        radius = draw.randint(*_RADII[size])
        # Clear of the edge, which a processor may crop.
        x, y = (draw.randint(radius + _SIZE // 12, _SIZE - radius - _SIZE // 12) for _ in range(2))
        image = Image.new("RGB", (_SIZE, _SIZE), (draw.randint(225, 255),) * 3)
        ImageDraw.Draw(image).regular_polygon((x, y, radius), _CORNERS[shape], draw.uniform(-15, 15), fill=colour)
        image.save(folder / f"{number}.png")
        yield {"file_name": f"{number}.png", "text": f"a {size} {colour} {shape}"}
