"""Read the plugin's series from `/metrics`, added up over a server's replicas."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

_PREFIX = "sglang:scr_"


class Samples:
    def __init__(self, text: str) -> None:
        self._all = [
            sample
            for family in text_string_to_metric_families(text)
            if family.name.startswith(_PREFIX)
            for sample in family.samples
        ]

    def by(self, name: str, label: str, **where: str) -> Counter[str]:
        """Return the series' whole numbers by a label's values, leaving out those at 0."""
        return +Counter(
            {key: round(value) for key, value in self._sums(name, label, where).items()}
        )

    def total(self, name: str, **where: str) -> float:
        return sum(self._sums(name, "", where).values())

    def mean(self, histogram: str, **where: str) -> float | None:
        count = self.total(f"{histogram}_count", **where)
        return self.total(f"{histogram}_sum", **where) / count if count else None

    def bound(self, histogram: str, share: float, **where: str) -> float:
        """Return the least bucket's bound that this share of the observations does not exceed."""
        buckets = self._sums(f"{histogram}_bucket", "le", where)
        return min(float(le) for le, count in buckets.items() if count >= share * buckets["+Inf"])

    def _sums(self, name: str, label: str, where: dict[str, str]) -> dict[str, float]:
        sums: dict[str, float] = {}
        for sample in self._all:
            if sample.name == _PREFIX + name and where.items() <= sample.labels.items():
                key = sample.labels.get(label, "")
                sums[key] = sums.get(key, 0) + sample.value
        return sums
