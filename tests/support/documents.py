"""PDFs and videos, made for the tests."""

import io
from fractions import Fraction

import av
from PIL import Image

HELVETICA = "/Subtype /Type1 /BaseFont /Helvetica"


def pdf(*pages, size=(612, 792), rotate=0, font=HELVETICA, style="", root="", page="", more=()):
    """Each page is its text, in large type; bytes are a font's codes. `more` objects follow the pages."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {root} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        f"<< /Type /Font {font} >>",
    ]
    for index, text in enumerate(pages):
        string = f"<{text.hex()}>" if isinstance(text, bytes) else f"({text})"
        drawing = f"BT /F 72 Tf {style} 60 {size[1] / 2} Td {string} Tj ET"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] /Rotate {rotate} {page} "
            f"/Resources << /Font << /F 3 0 R >> >> /Contents {5 + 2 * index} 0 R >>",
            f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        ]
    file, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate([*objects, *more], 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(objects) + len(more) + 1
    end = f"trailer\n<< /Size {count} /Root 1 0 R >>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {count}\n{table}{end}".encode()


def video(
    frames, container="mp4", codec="libx264", fps=10, rotation=0, pixels="yuv420p", flips=(), **options
):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, fps, options)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixels
        if rotation or flips:
            stream.set_display_rotation(rotation, **dict.fromkeys(flips, True))
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = index, Fraction(1, fps)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def fade(count, size=(64, 48)):
    """Frame n has the grey 8n."""
    return [Image.new("RGB", size, (8 * index % 256,) * 3) for index in range(count)]
