"""Loggers that print to the console, and one level for all of them."""

import logging
import sys
from logging import CRITICAL, DEBUG, ERROR, FATAL, INFO, NOTSET, WARNING

__all__ = [
    "CRITICAL",
    "DEBUG",
    "ERROR",
    "FATAL",
    "INFO",
    "NOTSET",
    "WARNING",
    "get_logger",
    "set_log_level",
]

_console = logging.StreamHandler(sys.stdout)  # its level is the one for all
_console.setFormatter(logging.Formatter("[%(levelname)s] %(message)s"))
_names = {"tiltyard.unity"}  # which reports on the game


def get_logger(name: str) -> logging.Logger:
    _names.add(name)
    logger = logging.getLogger(name)
    logger.addHandler(_console)
    if _console.level:
        logger.setLevel(_console.level)
    return logger


def set_log_level(log_level: int) -> None:
    _console.setLevel(log_level)
    for name in tuple(_names):
        get_logger(name).setLevel(log_level)
