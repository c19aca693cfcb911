"""The settings that each block of a prototxt may contain, whether Lanework reads them or ignores them."""

TOP_LEVEL_BLOCK = "net"
LAYER_BLOCKS = ("layer", "layers")  # The second is Caffe's old syntax.

_WINDOW = "kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w engine"
_FILLER = "type value min max mean std sparse variance_norm"
_STATE_RULE = "phase min_level max_level stage not_stage"
_WEIGHTS = "num_output bias_term weight_filler bias_filler axis"
_TRANSFORM = "scale mean_file crop_size mirror"
_PARAM_BLOCKS = {
    "accuracy_param": "top_k axis ignore_label",
    "batch_norm_param": "use_global_stats moving_average_fraction eps scale_bias scale_filler bias_filler engine",
    "bias_param": "axis num_axes filler",
    "concat_param": "axis concat_dim",
    "contrastive_loss_param": "margin legacy_version",
    "convolution_param": f"{_WEIGHTS} {_WINDOW} dilation group force_nd_im2col",
    "data_param": f"source batch_size rand_skip backend force_encoded_color prefetch shuffle {_TRANSFORM}",
    "dropout_param": "dropout_ratio engine",
    "dummy_data_param": "data_filler shape num channels height width",
    "eltwise_param": "operation coeff stable_prod_grad engine",
    "elu_param": "alpha engine",
    "flatten_param": "axis end_axis",
    "hdf5_data_param": "source batch_size shuffle",
    "hinge_loss_param": "norm",
    "image_data_param": f"source batch_size rand_skip shuffle new_height new_width is_color root_folder {_TRANSFORM}",
    "inner_product_param": f"{_WEIGHTS} transpose",
    "input_param": "shape",
    "loss_param": "ignore_label normalization normalize",
    "lrn_param": "local_size alpha beta norm_region k engine",
    "memory_data_param": "batch_size channels height width",
    "pooling_param": f"pool {_WINDOW} global_pooling round_mode ceil_mode",
    "power_param": "power scale shift",
    "prelu_param": "filler channel_shared",
    "relu_param": "negative_slope engine",
    "relu6_param": "engine",
    "reshape_param": "shape axis num_axes",
    "scale_param": "axis num_axes filler bias_term bias_filler",
    "shuffle_channel_param": "group",
    "sigmoid_param": "engine",
    "slice_param": "axis slice_point slice_dim",
    "softmax_param": "axis engine",
    "swish_param": "beta",
    "tanh_param": "engine",
    "transform_param": f"mean_value force_color force_gray {_TRANSFORM}",
    "window_data_param": "source batch_size fg_threshold bg_threshold fg_fraction context_pad crop_mode cache_images "
    f"root_folder {_TRANSFORM}",
}
_LAYER = f"name type bottom top loss_weight param include exclude {' '.join(_PARAM_BLOCKS)}"
_BLOCKS = _PARAM_BLOCKS | {
    TOP_LEVEL_BLOCK: "name layer layers input input_shape input_dim force_backward state debug_info",
    "layer": f"{_LAYER} phase propagate_down",
    "layers": f"{_LAYER} blobs_lr weight_decay blob_share_mode",
    "param": "name lr_mult decay_mult share_mode",
    "state": "phase level stage",
    **dict.fromkeys(("include", "exclude"), _STATE_RULE),
    **dict.fromkeys(("shape", "input_shape"), "dim"),
    **dict.fromkeys(("filler", "weight_filler", "bias_filler", "scale_filler", "data_filler"), _FILLER),
}
KNOWN_SETTINGS = {block: tuple(names.split()) for block, names in _BLOCKS.items()}

# Caffe lets any layer carry these blocks of unsupported layer types. They resemble known names, but are not typos.
UNSUPPORTED_PARAM_BLOCKS = ("bn_param", "clip_param", "crop_param", "exp_param", "log_param", "tile_param")
