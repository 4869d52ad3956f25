"""Telling a file's format by its first bytes."""

IMAGES = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"
VIDEOS = "MP4, MOV, WebM, MKV, AVI, MPEG-TS, FLV or GIF"

_PICTURE_BRANDS = {b"avif", b"avis", b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_PICTURE_STARTS = (
    b"\xff\xd8\xff",
    b"\x89PNG",
    b"GIF8",
    b"BM",
    b"II*\0",
    b"MM\0*",
    b"II+\0",
    b"MM\0+",
    b"RIFF",
)


def is_jpeg(data: bytes) -> bool:
    return data.startswith(_PICTURE_STARTS[0])


def is_pdf(data: bytes) -> bool:
    """Readers allow some bytes before the header."""
    return b"%PDF-" in data[:1024] and not data.startswith(_PICTURE_STARTS)


def video_container(data: bytes) -> str | None:
    """FFmpeg's name for it. Left to guess, FFmpeg would also open playlists, and the files that they name."""
    if data[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return None if data[8:12] in _PICTURE_BRANDS else "mov"
    if data.startswith(b"RIFF") and data[8:12] == b"AVI ":
        return "avi"
    starts = {b"\x1a\x45\xdf\xa3": "matroska", b"FLV\x01": "flv", b"GIF8": "gif"}
    is_transport_stream = data[:565:188] == b"GGGG" or data[4:581:192] == b"GGGG"
    return starts.get(data[:4]) or ("mpegts" if is_transport_stream else None)


def is_video(data: bytes) -> bool:
    return video_container(data) not in (None, "gif")
