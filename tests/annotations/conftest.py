import pytest

from kinoray.annotations.listing import list_videos
from kinoray.storage import StoragePath


class SourceDirectory:
    """A directory of videos and label files. Listing does not decode, so the videos are empty files."""

    def __init__(self, path):
        self.path = path
        self.storage_path = StoragePath.parse(path)

    def add_files(self, *names):
        """Create an empty file at each relative path in `names`."""
        for name in names:
            self.write_file(name, "")

    def write_file(self, name, content):
        """Write the text or bytes `content` to the relative path `name`, without translating newlines."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def list_videos(self, labels=None, classes=None, **options):
        """Return the `VideoListing`. `labels` and `classes` are relative to this directory."""
        labels = str(self.path / labels) if labels else None
        classes = str(self.path / classes) if classes else None
        return list_videos(self.storage_path, labels=labels, classes=classes, **options)

    def list_rows(self, **options):
        """Return `(id, *labels, *splits)` for each record of `list_videos(**options)`."""
        return [(record.id, *record.labels, *record.splits) for record in self.list_videos(**options).records]


@pytest.fixture
def source(tmp_path):
    return SourceDirectory(tmp_path)
