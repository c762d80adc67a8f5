"""Makes the README's animation from a run's first and last samples.

make demo && python -m toy.animate runs/demo docs/demo.gif
"""

from pathlib import Path

import av
import tyro
from PIL import Image, ImageDraw

from toy import clips

TILE, GAP, LINE = 128, 6, 22


def main(run: Path, output: Path, /) -> None:
    first, *_, last = sorted(run.glob("samples/step-*"))
    labels = {first: "before", last: f"after {int(last.name.removeprefix('step-'))} steps"}
    names = sorted(path.name for path in last.glob("*.mp4"))
    pair = 2 * TILE + 4 * GAP
    sheet = Image.new("RGB", (len(names) * pair - GAP, TILE + 2 * LINE), "white")
    draw, videos = ImageDraw.Draw(sheet), {}
    for index, name in enumerate(names):
        caption = (last / name).with_suffix(".txt").read_text().strip()
        draw.text((index * pair + TILE + 1.5 * GAP, LINE / 2), f'"{caption}"', "black", anchor="mm", font_size=14)
        for column, (folder, label) in enumerate(labels.items()):
            x = index * pair + GAP + column * (TILE + GAP)
            draw.text((x + TILE / 2, TILE + 1.5 * LINE), label, "dimgrey", anchor="mm", font_size=13)
            with av.open(str(folder / name)) as container:
                videos[x] = [frame.to_image() for frame in container.decode(video=0)]
    frames = []
    for pictures in zip(*videos.values(), strict=True):
        for x, picture in zip(videos, pictures, strict=True):
            sheet.paste(picture.resize((TILE, TILE), Image.Resampling.NEAREST), (x, LINE))
        frames.append(sheet.copy())
    palette = frames[0].quantize(128, Image.Quantize.MAXCOVERAGE, 4)  # one for all frames, so that the text stays still
    head, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    head.save(output, save_all=True, append_images=rest, duration=1000 // clips.FPS, loop=0)


if __name__ == "__main__":
    tyro.cli(main)
