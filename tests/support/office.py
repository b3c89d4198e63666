"""Small documents and workbooks, made in memory."""

import io
import zipfile
import zlib

import openpyxl

LOCKED_OFFICE_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + "EncryptedPackage".encode("utf-16-le")


def zipped(parts):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as package:
        for name, part in parts.items():
            package.writestr(name, part)
    return content.getvalue()


def edited(content, part, *replacements):
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        parts = {name: package.read(name).decode() for name in package.namelist()}
    for old, new in replacements:
        assert old in parts[part]
        parts[part] = parts[part].replace(old, new)
    return zipped(parts)


def xlsx(edit=None, **sheets):
    """A cell is a value, or a value and its format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for r, row in enumerate(rows, start=1):
            for c, cell in enumerate(row, start=1):
                value, code = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(r, c, value)
                written.number_format = code or written.number_format
    if edit:
        edit(book)
    book.save(content := io.BytesIO())
    return content.getvalue()


def ods(**sheets):
    """A row or a cell is its XML, or else a list of cells or a text. `Hidden` is hidden."""

    def cell(text):
        is_xml = text.startswith("<")
        return text if is_xml else f"<table:table-cell><text:p>{text}</text:p></table:table-cell>"

    def row(cells):
        is_xml = isinstance(cells, str)
        return (
            cells if is_xml else f"<table:table-row>{''.join(map(cell, cells))}</table:table-row>"
        )

    spaces = " ".join(
        f'xmlns:{each}="urn:oasis:names:tc:opendocument:xmlns:{each}:1.0"'
        for each in ("office", "style", "table", "text")
    )
    tables = "".join(
        f'<table:table table:name="{title}" table:style-name="{title}">'
        f"{''.join(map(row, rows))}</table:table>"
        for title, rows in sheets.items()
    )
    content = (
        f"<office:document-content {spaces}><office:automatic-styles>"
        '<style:style style:name="Hidden"><style:table-properties table:display="false"/>'
        "</style:style></office:automatic-styles><office:body>"
        f"<office:spreadsheet>{tables}</office:spreadsheet></office:body></office:document-content>"
    )
    return zipped({"content.xml": content})


def docx(body, prologue=""):
    """From a text, or the XML of paragraphs."""
    body = body if body.startswith("<") else f"<w:p><w:r><w:t>{body}</w:t></w:r></w:p>"
    space = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    document = f"{prologue}<w:document {space}><w:body>{body}</w:body></w:document>"
    return zipped({"word/document.xml": document})


def pdf(*pages, locked=False):
    """A page is a line of text, or None for only a picture, or its deflated content."""
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b""]
    for page in pages:
        drawn = f"BT /F 9 Tf 9 700 Td ({page}) Tj ET" if page else "0 0 99 99 re f"
        stream = page if isinstance(page, bytes) else zlib.compress(drawn.encode())
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 9000 792]/Contents %d 0 R/Resources<</Font"
            b"<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>" % (len(objects) + 2),
            b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(stream), stream),
        ]
    kids = b" ".join(b"%d 0 R" % number for number in range(3, len(objects), 2))
    objects[1] = b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))
    lock = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, start=1))
    return b"%%PDF-1.4\n%strailer\n<</Root 1 0 R%s>>\n%%%%EOF\n" % (body, lock * locked)
