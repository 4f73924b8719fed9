"""The tests of all backends that the kernels serve, so that they too run on the emulator."""

# ruff: noqa: F401
from tests.core.test_faults import (
    test_a_hole_in_a_range_of_many_steps,
    test_a_key_mask_leaves_the_queries_alone,
    test_a_loss_on_the_lse_alone,
    test_a_static_cache_with_left_padding,
    test_constant_values_do_not_drift,
    test_empty_rows,
    test_empty_sizes,
    test_extreme_logits,
    test_extreme_sinks,
    test_extreme_softcaps,
    test_garbage_between_documents,
    test_garbage_between_the_documents_of_neighbouring_live_queries,
    test_garbage_in_a_cache,
    test_nan_in_a_live_token_is_not_hidden,
    test_odd_sizes,
    test_off_centre_keys_and_values,
    test_offsets_beyond_32_bits,
    test_saturated_softmax,
    test_shared_prefixes_equal_the_unshared_batch,
    test_the_output_follows_the_memory_order_of_q,
    test_tokens_past_the_last_offset_are_zero,
)
from tests.core.test_founding_cases import (
    test_cache,
    test_packing_equals_the_samples_apart,
    test_pi0,
    test_pi0_denoising,
)
from tests.core.test_random_calls import test_random_call
