"""When a failed player may be started again."""

from tiltyard.settings.game import EnvSettings


class RestartBudget:
    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._times: list[float] = []

    @property
    def used(self) -> int:
        return len(self._times)

    def book(self, now: float) -> float | None:
        """The time for the next restart, or None if the player has had them all."""
        if self.used == self._settings.max_lifetime_restarts:
            return None
        allowed = self._settings.restarts_rate_limit_n
        period = self._settings.restarts_rate_limit_period_s
        if allowed == 0:
            now += period
        elif 0 < allowed <= self.used:
            now = max(now, self._times[-allowed] + period)
        self._times.append(now)
        return now
