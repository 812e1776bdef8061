"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter

from tokentape.capture_store.recorder import Recorder
from tokentape.model.capture import Capture


class CountingSink:
    """Counts calls on their way to the recorder."""

    def __init__(self, recorder: Recorder, registry: CollectorRegistry) -> None:
        self._recorder = recorder
        self.record_gap = recorder.record_gap
        self._calls = Counter(
            "tokentape_calls", "Model calls.", ["protocol", "status"], registry=registry
        )

    def record(self, capture: Capture) -> None:
        self._recorder.record(capture)
        self._calls.labels(capture.exchange.protocol, capture.exchange.status).inc()
