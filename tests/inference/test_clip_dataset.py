import pytest
import torch

from kinoray import ClipDataset, Predictor, load_model


def test_validation_item_is_clip_that_predictor_classifies(classifier_directory, dataset, video_path):
    *inputs, target = ClipDataset(dataset.directory.uri, "val", like=classifier_directory)[3]
    logits = load_model(classifier_directory)(*(tensor[None] for tensor in inputs))
    expected = Predictor(classifier_directory, "cpu").scores(video_path)
    assert target == 3
    assert logits[0].softmax(0).tolist() == pytest.approx(list(expected.values()), abs=1e-5)


def test_training_samples_follow_torch_seed(two_stream_model_directory, dataset):
    clip_dataset = ClipDataset(dataset.directory.uri, like=two_stream_model_directory)

    def sample_flow(seed):
        torch.manual_seed(seed)
        _, flow, _ = clip_dataset[0]
        return flow

    assert torch.equal(sample_flow(0), sample_flow(0))
    assert not torch.equal(sample_flow(0), sample_flow(1))


def test_saliency_dataset_has_window_and_map_for_each_fixated_frame(saliency_model_directory, gaze_dataset):
    clip_dataset = ClipDataset(gaze_dataset.directory.uri, "val", like=saliency_model_directory)
    window, saliency_map = clip_dataset[22]
    assert len(clip_dataset) == 23
    assert window.shape == (4, 32, 64, 3)
    assert saliency_map.shape == (32, 64)
