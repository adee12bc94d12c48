import subprocess
import sys

import psutil

from kinoray.inference.prediction import in_memory_video


def test_decoder_timeout_fails_only_one_video(
    trained_model_directory, video_directory, video_path, predict, run_user_error, tmp_path, monkeypatch
):
    predict(trained_model_directory, video_path)  # starts the decoder process
    psutil.Process(in_memory_video._decoder_process._process.pid).suspend()
    monkeypatch.setattr(in_memory_video, "DECODER_TIMEOUT_SECONDS", 2)
    stderr = run_user_error("predict", trained_model_directory, video_directory / "val", "--out", tmp_path / "all.csv")
    assert "Cannot read 1 video" in stderr
    assert "the decoder timed out" in stderr


def test_module_that_decoder_process_imports_does_not_import_torch():
    script = f"import sys, {in_memory_video.__name__}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
