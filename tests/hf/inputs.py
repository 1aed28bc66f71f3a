"""Finds inputs that a model accepts, by trying the usual layouts of text, images and audio under eager attention."""

import contextlib
import inspect
import itertools

import torch
from hf.configs import ORDINARY_TOKENS
from transformers import PreTrainedConfig

ROWS, LENGTH, DECODER_LENGTH = 2, 12, 9


def tokens(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, shape, generator=generator)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def parameters_of(model):
    return inspect.signature(model.forward).parameters


def moved(model, arguments):
    """Copies the arguments to the model's device and dtype. It always copies, since some models modify their inputs."""
    weight = next(model.parameters())

    def copied(x):
        return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype, copy=True)

    return {name: copied(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


def call(model, **arguments):
    return model(**moved(model, arguments))


def setting(config, *names, default=None):
    """The first of these fields that is set, in the config or in one of its sub-configs."""
    for name in names:
        if vars(config).get(name) is not None:
            return vars(config)[name]
    parts = (part for part in vars(config).values() if isinstance(part, PreTrainedConfig))
    return next((found for part in parts if (found := setting(part, *names)) is not None), default)


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _images(model, rows):
    """Yields a batch of `rows` images in each layout that the model's signature allows."""
    takes, config = parameters_of(model), getattr(model.config, "vision_config", None) or model.config
    patch = _pair(setting(config, "patch_size", "spatial_patch_size", default=16))[0]
    size = _pair(setting(config, "image_size", default=4 * patch))
    size = size if max(size) <= 256 else (64, 64)
    colours = setting(config, "num_channels", "in_channels", default=3)
    colours = colours if isinstance(colours, int) else 3
    image, patch_values = (colours, *size), colours * patch * patch
    for grid in {"image_grid_thw", "grid_thw"} & set(takes):
        name = "pixel_values" if "pixel_values" in takes else "hidden_states"
        frames = setting(config, "temporal_patch_size", "patch_temporal", default=1)
        for shape in ((frames * patch_values,), (patch_values,), (colours, patch, patch)):
            yield {name: noise(rows * 16, *shape), grid: torch.tensor([[1, 4, 4]] * rows)}
    if "aspect_ratio_ids" in takes:
        tiles = config.max_num_tiles
        yield {
            "pixel_values": noise(rows, 1, tiles, *image),
            "aspect_ratio_ids": torch.ones(rows, 1, dtype=torch.int64),
            "aspect_ratio_mask": (torch.arange(tiles) == 0).long().repeat(rows, 1, 1),
        }
    for places in {"image_position_ids", "pixel_position_ids"} & set(takes):
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(rows, 1, 1)
        yield {"pixel_values": noise(rows, 36, patch_values), places: grid}
    if "spatial_shapes" in takes:
        yield {
            "pixel_values": noise(rows, 16, patch_values),
            "pixel_attention_mask": torch.ones(rows, 16, dtype=torch.int64),
            "spatial_shapes": torch.tensor([[4, 4]] * rows),
        }
    if "flattened_patches" in takes:
        yield {"flattened_patches": noise(rows, 16, 2 + config.patch_embed_hidden_size).abs()}
    frames = setting(config, "num_frames", "frames_per_clip", default=2)
    for name in ("pixel_values", "pixel_values_images", "pixel_values_videos"):
        for stack in ((), (1,), (frames,)) if name in takes else ():
            yield {name: noise(rows, *stack, *image)}
            if "image_attention_mask" in takes and stack == (1,):
                yield {name: noise(rows, 1, *image), "image_attention_mask": torch.ones(rows, LENGTH, 1).long()}
            if "image_sizes" in takes:
                yield {name: noise(rows, *stack, *image), "image_sizes": torch.tensor([size] * rows)}


def _signals(model, rows):
    """Yields spectrograms, waveforms and time series, in each layout that the model's signature allows."""
    takes, config = parameters_of(model), model.config
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_feat_size", "feature_size"
    bins, frames = setting(config, *names, default=80), 2 * setting(config, "max_source_positions", default=32)
    if "input_features" in takes:
        for shape in ((bins, frames), (frames, bins)):
            yield {"input_features": noise(rows, *shape)}
            if "input_features_mask" in takes:
                yield {"input_features": noise(rows, *shape), "input_features_mask": torch.ones(rows, frames).long()}
    if "input_values" in takes:
        for shape in ((4000,), (1, 8000), (2, 8000), (setting(config, "max_length", default=frames), bins)):
            yield {"input_values": noise(rows, *shape)}
    if "past_values" in takes:
        length = setting(config, "context_length", default=32)
        yield {"past_values": noise(rows, length, setting(config, "num_input_channels", default=1))}
        yield {"past_values": noise(rows, min(length, 256))}


def _first_that_runs(model, candidates):
    error = ValueError("no known input fits the model's signature")
    for index, arguments in enumerate(candidates):
        try:
            with torch.no_grad():
                call(model, **arguments)
        except Exception as raised:
            error = error if index else raised
        else:
            return arguments
    raise error


def plain_inputs(model):
    """The smallest set of inputs that the model runs on: text alone, if possible."""
    takes = parameters_of(model)
    text = {"input_ids": tokens(ROWS, LENGTH)} if "input_ids" in takes else {}
    decoder = {"decoder_input_ids": tokens(ROWS, DECODER_LENGTH, seed=1)} if "decoder_input_ids" in takes else {}

    if "qformer_input_ids" in takes:
        text["qformer_input_ids"] = tokens(ROWS, 5, seed=2)

    def candidates():
        text_first = model.main_input_name == "input_ids"
        if text and text_first:
            yield text | decoder
        for media in itertools.chain(_images(model, ROWS), _signals(model, ROWS)):
            yield text | media | decoder
            if text:
                yield media | decoder
        if text and "bbox" in takes:
            yield text | decoder | {"bbox": torch.zeros(ROWS, LENGTH, 4)}
        if text and not text_first:
            yield text | decoder
        if not text and "inputs_embeds" in takes:
            yield {"inputs_embeds": noise(ROWS, LENGTH, model.config.hidden_size)} | decoder

    return _first_that_runs(model, candidates())


def image_inputs(model):
    """One sequence with one image: five text tokens, the image's placeholder tokens, and one more text token."""
    takes = parameters_of(model)
    placeholder = setting(model.config, "image_token_id", "image_token_index")
    decoder = {"decoder_input_ids": tokens(1, DECODER_LENGTH, seed=1)} if "decoder_input_ids" in takes else {}

    def candidates():
        for image in _images(model, 1):
            for count in _placeholder_counts(model, image) if placeholder is not None else [0]:
                ids = tokens(1, count + 6)
                marks = torch.zeros_like(ids)
                ids[:, 5 : 5 + count], marks[:, 5 : 5 + count] = placeholder or 0, 1
                kinds = {name: marks for name in ("mm_token_type_ids", "token_type_ids") if name in takes}
                yield {"input_ids": ids} | image | kinds | decoder

    return _first_that_runs(model, candidates())


def _placeholder_counts(model, image):
    """The placeholder counts to try: the number of image features, if the model reports it, then common values."""
    counts = []
    with contextlib.suppress(Exception), torch.no_grad():
        owner = model if hasattr(model, "get_image_features") else model.base_model
        features = owner.get_image_features(**moved(model, image))
        features = getattr(features, "pooler_output", features)
        counts.append(sum(x.numel() // x.shape[-1] for x in features))
    return dict.fromkeys([*counts, 4, 1, 16])
