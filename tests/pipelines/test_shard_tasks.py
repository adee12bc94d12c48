import os
import socket
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

from kinoray.cluster import executor
from kinoray.data.byte_ranges import ByteRangeReader
from kinoray.data.dataset import Dataset, read_shard_images
from kinoray.errors import UserError
from kinoray.pipelines.shard_tasks import ShardTask, VideoJob, build_shard
from kinoray.storage import StoragePath
from kinoray.video.decoder_process import DecoderProcess
from tests.support import faulty_decoders
from tests.support.datasets import preprocess
from tests.support.shell import wait_until

CANCELLATION_DEADLINE_SECONDS = 5


def create_task(directory, generators, timeout_seconds):
    """Return a task with a job for each of `generators`, whose keys serve as cache keys and video ids."""
    jobs = [VideoJob(name, name, generate, estimated_bytes=0) for name, generate in generators.items()]
    return ShardTask(StoragePath.parse(directory), "rgb-0.arrow", jobs, timeout_seconds)


class TestShardWithFaultyDecoders:
    @pytest.fixture(scope="class")
    @classmethod
    def task(cls, tmp_path_factory):
        generators = {
            "first": faulty_decoders.generate_images,
            "crashing": faulty_decoders.generate_then_crash,
            "long": partial(faulty_decoders.generate_images, 1100),
            "slow": faulty_decoders.generate_after_heartbeats,
            "hanging": faulty_decoders.generate_then_hang,
            "last": faulty_decoders.generate_images,
        }
        return create_task(tmp_path_factory.mktemp("dataset"), generators, timeout_seconds=0.7)

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, task):
        with DecoderProcess() as decoder:
            return build_shard(task, decoder)

    @pytest.fixture(scope="class")
    @classmethod
    def read_rows(cls, task, result):
        """A function that returns the decoder's process id and the frame index for each row of a video."""
        reader = ByteRangeReader(task.dataset_directory / "shards")

        def read(video_id, rows):
            images = read_shard_images(reader, result.metadata.entries[video_id].location, rows)
            return [tuple(map(int, bytes(image).split())) for image in images]

        return read

    def test_only_faulty_videos_fail(self, result):
        assert list(result.failures) == ["crashing", "hanging"]
        assert list(result.metadata.entries) == ["first", "long", "slow", "last"]

    def test_crash_reason_names_signal(self, result):
        assert result.failures["crashing"] == "the decoder crashed (SIGSEGV)"

    def test_timeout_reason_names_duration(self, result):
        assert result.failures["hanging"].startswith("the decoder timed out")
        assert "0.7 seconds" in result.failures["hanging"]

    def test_decoder_process_is_reused_until_it_fails(self, read_rows):
        pids = {video_id: read_rows(video_id, [1])[0][0] for video_id in ("first", "long", "slow", "last")}
        assert pids["first"] != pids["long"] == pids["slow"] != pids["last"]

    def test_rows_are_readable_in_any_order_across_record_batches(self, read_rows):
        rows = [1099, 0, 511, 512, 512, 1024]
        assert [frame_index for _, frame_index in read_rows("long", rows)] == rows

    def test_row_out_of_range_raises_index_error(self, read_rows):
        with pytest.raises(IndexError):
            read_rows("first", [2])

    def test_retried_task_reuses_finished_shard(self, task, result):
        retried = build_shard(task)
        assert retried.metadata == result.metadata
        assert retried.failures.keys() == result.failures.keys()


def test_storage_outage_fails_task_instead_of_video(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with socket.socket() as closed_endpoint, DecoderProcess() as decoder:
        closed_endpoint.bind(("127.0.0.1", 0))  # It does not listen, so connections fail immediately.
        _, port = closed_endpoint.getsockname()
        task = create_task(tmp_path, {"a": partial(faulty_decoders.open_unreachable_storage, port)}, timeout_seconds=60)
        with pytest.raises(UserError, match="storage is unreachable"):
            build_shard(task, decoder)


def test_cancellation_aborts_hanging_task_before_deadline(tmp_path):
    marker_path = tmp_path / "hanging"
    generators = dict.fromkeys(["a", "b"], partial(faulty_decoders.generate_then_hang, marker_path))
    task = create_task(tmp_path, generators, timeout_seconds=4 * CANCELLATION_DEADLINE_SECONDS)
    with DecoderProcess() as decoder, ThreadPoolExecutor(1) as pool:
        future = pool.submit(build_shard, task, decoder)
        wait_until(marker_path.exists)
        decoder.cancel()
        assert isinstance(future.exception(timeout=CANCELLATION_DEADLINE_SECONDS), CancelledError)
    assert not list(tmp_path.glob("shards/*"))


def test_threads_build_same_dataset_as_ray(dataset, video_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "is_ray_available", lambda: False)
    monkeypatch.setattr(executor, "open_ray_session", None)  # Using Ray would raise TypeError.
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    assert preprocess(video_directory, tmp_path / "out", flow="dis").manifest.digest == dataset.manifest.digest


@pytest.mark.slow
def test_gpu_workers_are_reused_across_shards(shell, video_directory):
    shell.environment["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1, "CPU": 2}'  # whether or not torch finds a GPU
    shell.environment.pop("CUDA_VISIBLE_DEVICES", None)
    job = shell.start("kinoray", "preprocess", video_directory, "--out", "out", "--flow", "tvl1")
    actor_decoder_pids = set()

    def record_decoders_and_poll():
        with suppress(psutil.Error):
            for process in job.children(recursive=True):
                is_decoder = "kinoray.video.decoder_process" in process.cmdline()
                if is_decoder and "MapWorker" in " ".join(process.parent().cmdline()):
                    actor_decoder_pids.add(process.pid)
        return job.poll() is not None

    wait_until(record_decoders_and_poll)
    dataset = Dataset(shell.directory / "out")
    assert [video.get_length("flow") for video in dataset] == [11] * 20
    assert 1 <= len(actor_decoder_pids) <= 2 < len({video.entry.flow.shard for video in dataset})
