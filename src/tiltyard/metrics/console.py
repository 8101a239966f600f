"""The log, in the form that scripts written for ML-Agents parse."""

import logging
import re
import sys

# Control codes but tab and newline, line separators, bidirectional overrides, lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def configure_logging(debug: bool) -> None:
    """Send the package's log to stdout. A second call replaces the first."""
    layout = "%(asctime)s %(levelname)s [%(filename)s:%(lineno)d]" if debug else "[%(levelname)s]"
    handler = _StdoutHandler()
    handler.setFormatter(logging.Formatter(f"{layout} %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("tiltyard")
    logger.handlers = [other for other in logger.handlers if not isinstance(other, _StdoutHandler)]
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)


def one_line(name: str) -> str:
    """A name that a game sent, with anything that a terminal would obey spelt out."""
    return _printable(name).replace("\n", r"\n").replace("\t", r"\t")


def encodable(text: str, encoding: str | None) -> str:
    """Spell out the characters that a legacy code page lacks."""
    encoding = encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class _StdoutHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: the live display stands in for stdout, to keep lines above itself.
        stream = sys.stdout
        if stream is None:  # pythonw.exe
            return
        try:
            text = _printable(self.format(record).replace("\r\n", "\n"))
            # The proxy has no encoding of its own.
            terminal = getattr(stream, "rich_proxied_file", stream)
            stream.write(encodable(text, getattr(terminal, "encoding", None)) + "\n")
            stream.flush()
        except OSError:
            pass  # a closed terminal or a full disk is no reason to stop training
        except Exception:
            self.handleError(record)
