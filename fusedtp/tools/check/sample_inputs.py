"""Makes a random batch with each input that a Transformers model takes: text, images, video, audio, encoder states.

A config does not state the shapes of these inputs. So each usual form is tried on the model, and the first form
that runs and affects the model's output is kept. A "marker" is a token that holds an image's or a sound's position.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedtp import _compat

WORDS = 64  # the text uses only token ids below this, which leaves the higher ids free for markers
_MOST_MARKERS = 600  # for one image or sound
_AUDIO_FRAMES = (32, 100)

Inputs = dict[str, Any]


class Sample(NamedTuple):
    inputs: Inputs
    missing: list[str]  # the inputs that the model takes, but for which no working form was found


def _setting(config: Any, tower: str, *names: str, default: Any = None) -> Any:
    """The first of `names` that is set in a sub-config whose name matches `tower`, or else in `config` itself."""
    towers = [getattr(config, name, None) for name in config.sub_configs if re.search(tower, name)]
    values = [getattr(each, name, None) for each in (*towers, config) for name in names]
    value = next((each for each in values if each), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.int64)


def _images(config: Any, size: int, name: str) -> Iterator[Inputs]:
    def setting(*names: str, default: int) -> int:
        return int(_setting(config, "vis|image|encoder", *names, default=default))

    patch, colours = setting("patch_size", default=4), setting("num_channels", "in_channels", default=3)
    side, video = setting("image_size", default=4 * patch), "video" in name
    picture, sizes = (colours, side, side), _ones(size, 2) * side
    medium, frames = "video" if video else "image", setting("temporal_patch_size", "patch_temporal", default=1)
    grid = {f"{medium}_grid_thw": torch.tensor([[1, 4, 4]] * size)}
    for shape in ((colours * frames * patch**2,), (colours * patch**2,), (colours, patch, patch)):
        yield {name: torch.randn(size * 16, *shape)} | grid
    edge = 2 * setting("pooling_kernel_size", default=2)
    positions = torch.cartesian_prod(torch.arange(edge), torch.arange(edge)).expand(size, -1, -1)
    patches = torch.randn(size, edge**2, colours * patch**2)
    lengths = {"num_frames_per_video": _ones(size)} if video else {}
    yield {name: patches, f"{medium}_position_ids": positions} | lengths
    yield {name: patches, "spatial_shapes": _ones(size, 2) * edge, "pixel_attention_mask": _ones(size, edge**2)}
    tiles = setting("max_num_tiles", default=1)
    ratios = {"aspect_ratio_ids": _ones(size, 1), "aspect_ratio_mask": _ones(size, 1, tiles)}
    yield {name: torch.randn(size, 1, tiles, *picture)} | ratios
    for more in ((2,), ()) if video else ((), (1,), (2,)):
        yield {name: torch.randn(size, *more, *picture)}
        yield {name: torch.randn(size, *more, *picture), "image_sizes": sizes}
    yield {name: patches}  # last, since a convolution would take a batch of three for one image


def _sounds(config: Any, size: int, name: str) -> Iterator[Inputs]:
    if name == "input_values":
        for shape in ((size, 4000), (size, 1, 4000)):
            yield {name: torch.randn(shape)}
            yield {name: torch.randn(shape), "padding_mask": _ones(size, 4000)}
        return
    features = ("num_mel_bins", "feature_size", "input_feat_size", "input_feat_per_channel", "input_dim")
    bins = _setting(config, "audio|encoder|speech", *features, default=80)
    for frames in _AUDIO_FRAMES:
        for shape in ((size, bins, frames), (size, frames, bins)):
            yield {name: torch.randn(shape)}
            mask = _ones(size, frames).to(torch.bool if shape[1] == frames else torch.int64)
            for key in ("input_features_mask", "feature_attention_mask"):
                yield {name: torch.randn(shape), key: mask}


def _encoder_states(config: Any, size: int, name: str) -> Iterator[Inputs]:
    if getattr(config, "add_cross_attention", True):
        yield {name: torch.randn(size, 3, config.get_text_config().hidden_size, requires_grad=True)}


# For an argument of `forward`: its usual forms, and the prefix of its marker's key, as in `config.image_token_id`.
_KINDS = {
    "pixel_values": (_images, "image"),
    "pixel_values_videos": (_images, "video"),
    "input_features": (_sounds, "audio"),
    "input_values": (_sounds, "audio"),
    "encoder_hidden_states": (_encoder_states, ""),
}


class _Search:
    def __init__(self, model: Any, size: int, length: int) -> None:
        self.model, self.size, self.names = model, size, inspect.signature(type(model).forward).parameters
        self.text = torch.randint(3, WORDS, (size, length))
        self.error: Exception = ValueError("no input changes its output")

    def inputs(self, media: Inputs, markers: dict[str, int]) -> Inputs:
        """Adds the text inputs to `media`. Each medium gets `markers[medium]` markers, followed by one word."""
        parts, kinds = [self.text[:, :1]], [0]
        for medium, count in markers.items():
            parts += [_ones(self.size, count) * self._token(medium), self.text[:, :1]]
            kinds += [{"image": 1, "video": 2}.get(medium, 0)] * count + [0]
        ids = torch.cat([*parts, self.text[:, 1:]], 1)
        types = torch.tensor(kinds + [0] * (ids.shape[1] - len(kinds))).expand_as(ids)
        inputs: Inputs = {"input_ids": ids, "decoder_input_ids": self.text, "mm_token_type_ids": types}
        inputs |= {"qformer_input_ids": self.text, "bbox": torch.stack([ids, ids, 2 * ids, 2 * ids], -1)}
        if "perceiver_embeddings" in self.names:
            inputs["image_attention_mask"] = torch.ones_like(ids)[..., None]
        if "input_ids" in self.names:
            inputs["attention_mask"] = torch.ones_like(ids)
            inputs["attention_mask"][-1, -1] = 0
        two_types = (getattr(self.model.config, "type_vocab_size", None) or 0) > 1
        inputs["token_type_ids"] = ids % 2 if two_types else types
        caches = {"use_cache": False} if {"cache", "use_cache"} & set(self.names) else {}
        return {name: value for name, value in inputs.items() if name in self.names} | caches | media

    def _token(self, medium: str) -> Any:
        return _setting(self.model.config, "text", f"{medium}_token_id", f"{medium}_token_index")

    def output(self, inputs: Inputs) -> Tensor | None:
        try:
            tensors = _compat.tensors_in(list(self.model(**inputs).values()))
            return torch.cat([each.flatten() for each in tensors if each.is_floating_point()])
        except Exception as error:
            self.error = error
            return None

    def _count(self, media: Inputs, markers: dict[str, int], medium: str) -> dict[str, int] | None:
        """Adds to `markers` the count that `medium` needs, guessed from the numbers in Transformers' error message."""
        if not (medium and "input_ids" in self.names and self._token(medium)):
            return markers if self.output(self.inputs(media, markers)) is not None else None
        if self.output(self.inputs(media, markers | {medium: 2})) is not None:
            return markers | {medium: 2}
        width = getattr(self.model.config.get_text_config(), "hidden_size", 1)
        numbers = [int(each) for each in re.findall(r"\d+", str(self.error))]
        counts = [n // unit for n in numbers for unit in (1, self.size, self.size * width) if n % unit == 0]
        for count in sorted({count for count in counts if 0 < count <= _MOST_MARKERS} - {2})[:6]:
            if self.output(self.inputs(media, markers | {medium: count})) is not None:
                return markers | {medium: count}
        return None

    def add(self, name: str, media: Inputs, markers: dict[str, int]) -> tuple[Inputs, dict[str, int]] | None:
        forms, medium = _KINDS[name]
        for form in forms(self.model.config, self.size, name):
            if set(form) <= set(self.names) and (found := self._count(media | form, markers, medium)) is not None:
                first, second = (self.output(self.inputs(media | form | x, found)) for x in ({}, {name: -form[name]}))
                if first is not None and second is not None and first.isfinite().all() and not first.equal(second):
                    return media | form, found
        return None


@torch.no_grad()
def sample(model: Any, size: int, length: int) -> Sample:
    """Makes a batch of `size` samples with `length` words each, with labels if the model takes one for each token.
    The model must be on the CPU and in evaluation mode."""
    search, missing = _Search(model, size, length), []
    media, markers = Inputs(), dict[str, int]()
    for name in filter(search.names.__contains__, _KINDS):
        if found := search.add(name, media, markers):
            media, markers = found
        elif name != "encoder_hidden_states":  # many models take this argument but have no cross-attention
            missing.append(name)
    inputs = search.inputs(media, markers)
    targets = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    for more in [{"labels": targets}, {}] if "labels" in search.names else [{}]:
        if search.output(inputs | more) is not None:
            return Sample(inputs | more, missing)
    raise search.error
