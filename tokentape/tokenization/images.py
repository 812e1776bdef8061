"""Describing the images that a generation was asked with."""

from tokentape.engines.samples import Sample
from tokentape.model.images import MediaKind, bytes_in, is_data_url, media_type_of, sha256_of
from tokentape.model.record import RecordImage

_LONGEST_ADDRESS = 8192


class ImageDescriber:
    """Hashes each image once, however many of a trajectory's records hold it."""

    def __init__(self) -> None:
        self._known: dict[str | None, tuple[str | None, str | None]] = {}

    def describe(self, sample: Sample) -> list[RecordImage]:
        """Their ranges are left to attribution."""
        engine = sample.engine.preprocessing
        return [
            RecordImage(
                *self._identify(url),
                message_index=message,
                url=url[:_LONGEST_ADDRESS] if url and not is_data_url(url) else None,
                settings=settings,
                processor_kwargs=engine.processor_kwargs(settings),
                background=engine.background(settings),
            )
            for message, kind, url, settings, _ in sample.media
            if kind is MediaKind.IMAGE
        ]

    def _identify(self, url: str | None) -> tuple[str | None, str | None]:
        if url not in self._known:
            data = bytes_in(url)
            self._known[url] = (sha256_of(data), media_type_of(data)) if data else (None, None)
        return self._known[url]


def sent_urls(sample: Sample) -> list[str | None]:
    """Return how each of the images that `describe` lists was sent."""
    return [medium.url for medium in sample.media if medium.kind is MediaKind.IMAGE]
