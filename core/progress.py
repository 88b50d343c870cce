"""Progress of a long job: a bar on a terminal, plain log lines elsewhere."""

import logging
import sys
import threading
import time

from tqdm import tqdm

_LINE_EVERY_S = 10
_FIGURES = "{n:,.0f}/{total:,.0f}{unit}, {rate_noinv_fmt}, {remaining} left{postfix}"

log = logging.getLogger(__name__)

# Its own lock is shared between processes, and Python warns of that one when a signal ends the program.
tqdm.set_lock(threading.RLock())


class Progress:
    """Shows the label, throughput and time left. Use it as a context manager."""

    def __init__(self, label: str, total: float, unit: str, *, shown: bool) -> None:
        self._label = label
        self._total = total
        self._unit = f" {unit}"
        self._shown = shown
        self._done = 0.0
        self._started = self._logged = time.monotonic()
        self._bar = tqdm(
            desc=label,
            total=total,
            unit=self._unit,
            bar_format="{l_bar}{bar}| " + _FIGURES,
            smoothing=0.1,
            dynamic_ncols=True,
            disable=not (shown and total and sys.stderr.isatty()),
        )

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, amount: float, remark: str = "") -> None:
        amount = min(amount, self._total - self._done)
        self._done += amount
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(remark, refresh=False)
            self._bar.update(amount)
        elif self._shown and now - self._logged >= _LINE_EVERY_S:
            self._logged = now
            log.info(
                tqdm.format_meter(
                    self._done,
                    self._total,
                    now - self._started,
                    prefix=self._label,
                    unit=self._unit,
                    bar_format="{desc}: " + _FIGURES,
                    postfix=remark,
                )
            )
