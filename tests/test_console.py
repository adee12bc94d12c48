import math
import time

import pytest

from kinoray import console


def test_markup_and_emoji_codes_are_printed_literally(capsys):
    console.print_text("[red] :cat:")
    assert capsys.readouterr().out == "[red] :cat:\n"


def test_warning_goes_to_stderr(capsys):
    console.print_warning("The disk is almost full.")
    assert capsys.readouterr() == ("", "Warning: The disk is almost full.\n")


def test_json_output_rejects_nan():
    with pytest.raises(ValueError, match="not JSON compliant"):
        console.print_json({"loss": math.nan})


def test_command_is_quoted_for_a_shell():
    assert console.format_command("preprocess", "my videos", "--fps", 5) == "kinoray preprocess 'my videos' --fps 5"


def test_progress_log_line_has_a_unit(capsys, monkeypatch):
    monkeypatch.setattr(console, "PROGRESS_LOG_INTERVAL_SECONDS", 0)
    with console.track_progress("Decoding", 2000, "videos") as update_progress:
        update_progress(1)
        time.sleep(0.01)  # The speed estimate needs two samples at different times.
        update_progress(1200)
    assert "Decoding: 1,200 of 2,000 videos, " in capsys.readouterr().err
