"""What a fit found: as JSON, in words, and as the ranges for a study."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from quickstudy.core.errors import listed
from quickstudy.core.options import flag
from quickstudy.proof.wording import aligned
from quickstudy.report.markup import brief

FIT_FILE, RANGES_FILE = "fit.json", "ranges.toml"
MARGIN = 0.1  # a range passes each end of what was found by this share of that end

_FLAWS = {
    "action_lag": "a lag of {} steps",
    "action_delay": "a delay of {} steps",
    "sensor_bias": "a sensor bias of {}",
}


@dataclass(frozen=True)
class Key:
    value: float
    low: float  # of the 95% interval. For a key that is not identifiable, its bounds.
    high: float
    identifiable: bool
    at_bound: bool


@dataclass(frozen=True)
class Flaw:
    value: Any  # steps, or for a bias a number, or one for each column of `rmse`
    rmse: dict[str, float]  # with all that is missing


@dataclass(frozen=True)
class LogFit:
    file: str
    rows: int
    skipped_rows: int
    keys: dict[str, Key]
    rmse: dict[str, float]
    noise: dict[str, float]
    explains: bool
    missing: dict[str, Flaw]
    keys_with_missing: dict[str, Key]  # empty if nothing is missing


@dataclass(frozen=True)
class Fit:
    env: str
    keys: dict[str, Key]  # from all logs together
    logs: list[LogFit]
    explains: bool
    missing: dict[str, Flaw]
    ranges: dict[str, Any]  # the content of ranges.toml
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": 1, **asdict(self)}

    def headline(self) -> str:
        logs = "the log" if len(self.logs) == 1 else "the logs"
        found = [_FLAWS[name].format(in_words(x.value)) for name, x in self.missing.items()]
        lacks = f"It lacks {listed(found, 'and')}." if found else ""
        if not self.explains:
            other = "No lag, delay or bias would clearly help, so look at its equations and bounds."
            return f"{self.env} does not explain {logs}. {lacks or other}"
        return f"{self.env} explains {logs}{', but could do better. ' + lacks if found else '.'}"

    def key_rows(self) -> list[list[str]]:
        rows = [["key", "value", "95% interval", *["with what is missing"] * self._is_mended, ""]]
        for name, key in self.keys.items():
            remark = "at a bound" * key.at_bound if key.identifiable else "the log cannot tell"
            interval = f"{key.low:.4g} to {key.high:.4g}"
            mended = (
                [f"{self.logs[0].keys_with_missing[name].value:.4g}"] if self._is_mended else []
            )
            rows.append([name, f"{key.value:.4g}", interval, *mended, remark])
        return rows

    def log_rows(self) -> list[list[str]]:
        rows = [["log", "rows", "skipped", "column", "noise", "rmse"]]
        rows[0] += ["with what is missing"] * bool(self.missing)
        for log in self.logs:
            mended = next((x.rmse for x in log.missing.values()), {})
            for column, rmse in log.rmse.items():
                counts = [f"{log.rows:,}", f"{log.skipped_rows:,}"]
                rows.append([log.file, *counts, column, brief(log.noise[column]), brief(rmse)])
                rows[-1] += [brief(mended[column]) if mended else ""] * bool(self.missing)
        return rows

    def __str__(self) -> str:
        tables = [aligned(self.key_rows()), "", aligned(self.log_rows())]
        return "\n".join([*tables, "", self.headline(), *self.notes])

    def ranges_text(self) -> str:
        """JSON's strings, numbers and lists are TOML's too."""
        flags = listed([flag(x) for x in self.ranges if x != "vary"] + ["--vary"], "and")
        return "\n".join(
            [
                f"# {flags}, for quickstudy study --config.",
                "# A range covers each log's 95% interval, and passes each end by "
                f"{MARGIN:.0%}, within the bounds",
                "# that the fit was given. Widen it for conditions that no log has seen.",
                *_toml_lines((k, x) for k, x in self.ranges.items() if k != "vary"),
                "\n[vary]",
                *_toml_lines(
                    (json.dumps(k, ensure_ascii=False), x) for k, x in self.ranges["vary"].items()
                ),
                "",
            ]
        )

    @property
    def _is_mended(self) -> bool:
        return len(self.logs) == 1 and bool(self.missing)


def in_words(value: Any) -> str:
    return f"[{', '.join(map(brief, value))}]" if isinstance(value, list) else brief(value)


def _toml_lines(pairs: Iterable[tuple[str, Any]]) -> list[str]:
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in pairs]
