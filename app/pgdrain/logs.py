"""Log output for processes that pgdrain owns. An application that mounts it keeps its own."""

import logging
import sys

import structlog
from structlog.typing import Processor


def configure_logging(*, format: str = "auto", level: str = "info") -> None:
    """Write structlog's and the standard library's records to stderr, one JSON object a line.

    `format` is "json", "text", or "auto", which is text on a terminal.
    """
    terminal = sys.stderr.isatty()
    readable = format == "text" or (format == "auto" and terminal)
    annotate: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if readable else "iso", utc=not readable),
    ]
    render: list[Processor]
    if readable:
        # Plain tracebacks, because rich's show local variables.
        plain = structlog.dev.plain_traceback
        render = [structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=plain)]
    else:
        render = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]

    structlog.configure(
        processors=[*annotate, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=annotate,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    # Warnings and above only: at "info", HTTP libraries log whole URLs, which can hold secrets.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
