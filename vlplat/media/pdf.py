"""A PDF's pages, drawn by PDFium, which runs none of a document's scripts."""

import math
from contextlib import closing

import pypdfium2 as pdfium

from vlplat.media.source import Picture, Source, Survey, UndecodableError, acceptable

# A4 or Letter at about 150 dpi. By area, since scanners and slides state page sizes that mean nothing.
_PAGE_PIXELS = 2_200_000
_LONGEST_SIDE = 8000


class PdfFile(Source):
    def __init__(self, data: bytes) -> None:
        try:
            self._document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
                raise UndecodableError("needs a password. Save a copy without one.") from None
            raise
        self._document.init_forms()  # or what was filled in would not be drawn
        self.survey = Survey(len(self._document), is_document=True)

    def picture(self, at: float, enough: int) -> Picture:
        """Its original size is in points."""
        with closing(self._document[int(at)]) as page:
            width, height = page.get_size()
            scale = min(math.sqrt(_PAGE_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))
            with closing(page.render(scale=scale)) as bitmap:
                image = bitmap.to_pil().convert("RGB")
        return acceptable(image, (max(1, round(width)), max(1, round(height))))
