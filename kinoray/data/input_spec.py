"""The interface between a model and the data: which frames and crops of a video become which input tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from kinoray.data.dataset import Dataset
from kinoray.data.sampling import Indices
from kinoray.data.schema import Stream
from kinoray.data.transforms import CropBox, VideoReader
from kinoray.video.frame_config import FlowMethod

InputShapes = dict[str, tuple[int, ...]]  # by input name: (time, height, width, channels)
InputArrays = Mapping[str, NDArray[np.uint8]]  # by input name


@dataclass(frozen=True)
class View:
    """One temporal and spatial crop of a video."""

    frame_indices: Indices  # one frame for each time step of the input
    box: CropBox


@dataclass(frozen=True, kw_only=True)
class TestProtocol:
    """How `kinoray evaluate` tests a classifier. The field names are that command's options."""

    __test__: ClassVar[bool] = False  # pytest would collect the class by its name

    sampling: Literal["sparse", "twice", "dense"] | None = None  # None keeps the sampling of training
    test_crops: int = 1
    full_res: bool = False
    test_clips: int = 1
    test_flips: bool = False


class InputSpec(ABC):
    """What a model takes as input.

    Subclasses are frozen dataclasses that do not import torch, because decoder processes unpickle them. They also
    provide `streams`, as a field or a property.
    """

    streams: Sequence[Stream]  # the stored streams that the inputs are rendered from

    @property
    @abstractmethod
    def input_shapes(self) -> InputShapes:
        """The shapes of one training sample. The names are the arguments of the model's `forward`, in order."""

    @abstractmethod
    def check_dataset(self, dataset: Dataset, flow_method: FlowMethod = "none") -> None:
        """Raise `UserError` if `dataset` lacks frames or flow that this spec reads.

        The message gives the preprocess command that adds them, with `flow_method` unless that is "none".
        """


class ClassifierInputSpec(InputSpec):
    """The input of a classifier: one random view of a video in training, and fixed views at test time.

    A model's config.json stores the fields of its spec.
    """

    test_options: ClassVar[Collection[str]] = ()  # the fields of `TestProtocol` that apply to this spec

    @abstractmethod
    def sample_train_view(
        self, video: VideoReader, rng: np.random.Generator, *, flip: bool, has_all_frames: bool = True
    ) -> View:
        """Return a random view of `video`.

        Args:
            video: The video to sample.
            rng: The only source of randomness.
            flip: Whether to flip the view horizontally with probability 0.5.
            has_all_frames: False if the dataset stores only the frames of one sampling protocol.
        """

    @abstractmethod
    def get_test_views(self, video: VideoReader) -> list[View]:
        """Return the views of `video` whose predictions are averaged. Their count is the same for every video."""

    @abstractmethod
    def get_test_image_indices(self, stream: Stream, frame_count: int, stream_length: int) -> Indices:
        """Return the frames or flow fields that the test views read, so that prediction decodes no others.

        Args:
            stream: The stream to index.
            frame_count: The number of RGB frames in the video.
            stream_length: The number of frames or flow fields in `stream`.
        """

    @abstractmethod
    def render_views(self, video: VideoReader, views: Sequence[View], out: InputArrays) -> None:
        """Write the pixels of `views` into `out`, whose arrays are (views, time, height, width, channels)."""

    @abstractmethod
    def apply_test_protocol(self, protocol: TestProtocol) -> Self:
        """Return a copy that follows `protocol`, ignoring the fields that are not in `test_options`."""

    @abstractmethod
    def describe_test_protocol(self) -> list[str]:
        """Return the words that name this spec's test protocol in MLflow, such as ["sparse", "1-crop"]."""

    def get_test_shapes(self, video: VideoReader) -> InputShapes:
        """Return the shapes of one test view of `video`. By default they are the training shapes."""
        return self.input_shapes

    def render_test_views(self, video: VideoReader, views: Sequence[View] | None = None) -> InputArrays:
        """Return the pixels of `views`, by default all test views, as (views, time, height, width, channels)."""
        views = self.get_test_views(video) if views is None else views
        shapes = self.get_test_shapes(video)
        arrays = {name: np.empty((len(views), *shape), np.uint8) for name, shape in shapes.items()}
        self.render_views(video, views, arrays)
        return arrays
