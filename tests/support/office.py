"""PDF and Word files, written as the tests need them."""

import docx
from fpdf import FPDF


def pdf_bytes(*pages, password=None):
    """A page of `None` has a drawing and no text, as a scan has."""
    document = FPDF()
    document.set_font("Helvetica", size=11)
    if password:
        document.set_encryption(owner_password=password, user_password=password)
    for text in pages:
        document.add_page()
        if text is None:
            document.rect(20, 20, 50, 50, style="F")
        else:
            document.multi_cell(0, 6, text)
    return bytes(document.output())


def write_word(path, *paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    document.save(path)
    return path
