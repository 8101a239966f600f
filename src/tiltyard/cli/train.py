"""`tiltyard train`."""

from tiltyard.cli.arguments import Arguments
from tiltyard.metrics.console import configure_logging
from tiltyard.settings.run import RunSettings
from tiltyard.settings.support import require_supported


def start_logging(debug: bool) -> None:
    configure_logging(debug)


def run(settings: RunSettings, _: Arguments) -> None:
    require_supported(settings)

    from tiltyard.launch.training import run_training  # slow: mistakes are reported before it

    run_training(settings)
