"""A conventional TSM baseline in one script. `python -m benchmarks.plain_tsm VIDEOS FRAMES SEED` prints its top-1.

ffmpeg extracts every frame, PIL loads the clips, and eager PyTorch trains ResNet-18 with the published code's
hyperparameters for ARID.
"""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image

NUM_SEGMENTS = 8
SHORT_SIDE = 128
CROP_SIZE = 112
BATCH_SIZE = 8
EPOCHS = 15
EVAL_INTERVAL_EPOCHS = 5
MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def shift_channels(_module, inputs):
    """A forward pre-hook that applies the published temporal shift, into a zero-filled copy of `inputs[0]`."""
    clips = inputs[0].unflatten(0, (-1, NUM_SEGMENTS))
    fold = clips.shape[2] // 8
    shifted = torch.zeros_like(clips)
    shifted[:, :-1, :fold] = clips[:, 1:, :fold]
    shifted[:, 1:, fold : 2 * fold] = clips[:, :-1, fold : 2 * fold]
    shifted[:, :, 2 * fold :] = clips[:, :, 2 * fold :]
    return shifted.flatten(0, 1)


def create_model(arch, num_classes, pretrained=False):
    """Return timm's ResNet `arch` with `num_classes` outputs, and a temporal shift in each residual branch."""
    model = timm.create_model(arch, pretrained, num_classes=num_classes, drop_rate=0.5)
    for name, layer in model.named_modules():
        if name.startswith("layer") and name.endswith("conv1"):
            layer.register_forward_pre_hook(shift_channels)
    return model


def create_optimizer(model):
    """Return SGD for `model`, with the published learning rates and weight decay for each kind of parameter."""
    backbone_parameters = [parameter for name, parameter in model.named_parameters() if not name.startswith("fc.")]
    groups = [
        {"params": [parameter for parameter in backbone_parameters if parameter.ndim > 1], "weight_decay": 5e-4},
        {"params": [parameter for parameter in backbone_parameters if parameter.ndim == 1]},
        {"params": [model.fc.weight], "lr": 0.005, "weight_decay": 5e-4},
        {"params": [model.fc.bias], "lr": 0.01},
    ]
    return torch.optim.SGD(groups, 0.001, momentum=0.9)


def extract_frames(video, output_directory):
    """Write every frame of `video` to `output_directory` as a JPEG file."""
    output_directory.mkdir(parents=True)
    command = ["ffmpeg", "-v", "error", "-nostdin", "-i", video, "-an", "-vf", f"scale=-2:{SHORT_SIDE}"]
    subprocess.run([*command, "-threads", "1", "-q:v", "3", output_directory / "%05d.jpg"], check=True)


class FrameDataset(torch.utils.data.Dataset):
    """Normalized clips and labels from `directory`/<class>/<video>/*.jpg, augmented if `is_training`."""

    def __init__(self, directory, is_training):
        self.is_training = is_training
        self.videos = [
            (sorted(video_directory.iterdir()), label)
            for label, class_directory in enumerate(sorted(directory.iterdir()))
            for video_directory in sorted(class_directory.iterdir())
        ]

    def __len__(self):
        return len(self.videos)

    def __getitem__(self, index):
        paths, label = self.videos[index]
        frames = []
        for segment in range(NUM_SEGMENTS):
            offset = random.random() if self.is_training else 0.5
            frames.append(Image.open(paths[int((segment + offset) * len(paths) / NUM_SEGMENTS)]).convert("RGB"))
        box = self._sample_crop_box(*frames[0].size)
        frames = [frame.crop(box).resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR) for frame in frames]
        if self.is_training and random.random() < 0.5:
            frames = [frame.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for frame in frames]
        clip = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).contiguous()
        return (clip / 255 - MEAN) / STD, label

    def _sample_crop_box(self, frame_width, frame_height):
        if self.is_training:
            sides = [int(SHORT_SIDE * scale) for scale in (1, 0.875, 0.75, 0.66)]
            sizes = [
                (side, other) for index, side in enumerate(sides) for other in sides[max(0, index - 1) : index + 2]
            ]
            width, height = random.choice(sizes)
            left = int(random.randrange(5) / 4 * (frame_width - width))
            top = int(random.randrange(5) / 4 * (frame_height - height))
            return left, top, left + width, top + height
        left = (frame_width - CROP_SIZE) // 2
        top = (frame_height - CROP_SIZE) // 2
        return left, top, left + CROP_SIZE, top + CROP_SIZE


def create_loader(directory, is_training):
    """Return a `DataLoader` over `FrameDataset(directory, is_training)`."""
    return torch.utils.data.DataLoader(
        FrameDataset(directory, is_training),
        BATCH_SIZE,
        shuffle=is_training,
        num_workers=2,
        multiprocessing_context="fork",  # every epoch starts new workers, and fork starts them fastest
    )


def main(video_directory, frame_directory, seed):
    torch.manual_seed(seed)
    videos = list(video_directory.glob("*/*/*"))
    output_directories = [frame_directory / video.relative_to(video_directory) for video in videos]
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(extract_frames, videos, output_directories))
    train_loader = create_loader(frame_directory / "train", is_training=True)
    val_loader = create_loader(frame_directory / "val", is_training=False)

    model = create_model("resnet18.tv_in1k", len(list((frame_directory / "train").iterdir())), pretrained=True)
    torch.nn.init.normal_(model.fc.weight, std=0.001)
    optimizer = create_optimizer(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [11])

    def compute_logits(clips):
        return model(clips.flatten(0, 1)).unflatten(0, (-1, NUM_SEGMENTS)).mean(1)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for clips, labels in train_loader:
            F.cross_entropy(compute_logits(clips), labels).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 20)
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        if epoch % EVAL_INTERVAL_EPOCHS == 0:
            model.eval()
            with torch.no_grad():
                is_correct = torch.cat([compute_logits(clips).argmax(1) == labels for clips, labels in val_loader])
    print(is_correct.float().mean().item())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
