"""A program that takes a PDF on its input, and writes its text. It imports nothing of weightline.

PDFium allows one thread, and has no limit on what a page unpacks to, so it gets its own process.
"""

import resource
import signal
import sys

LOCKED, DAMAGED = 3, 4
MEMORY_BYTES = 1_000_000_000
SECONDS_PER_PAGE = 20


def main(enough: int) -> int:
    """It stops after the page that brings the text to `enough` characters."""
    import pypdfium2 as pdfium

    content = sys.stdin.buffer.read()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES + len(content),) * 2)
    signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_PAGE)
    try:
        for page in pdfium.PdfDocument(content):
            text = page.get_textpage().get_text_range().strip()
            page.close()
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_PAGE)
            if any(map(str.isalpha, text)):  # A scan's pages may be stamped with their numbers.
                sys.stdout.buffer.write(f"{text}\n\n".encode(errors="ignore"))
                if (enough := enough - len(text)) <= 0:
                    break
    except pdfium.PdfiumError as error:
        locks = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        return LOCKED if error.err_code in locks else DAMAGED
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
