import copy

import pytest
import torch
from torch.testing import assert_close

from steadygpt import GPT, GPTModule
from steadygpt.model.gpt import KVCache
from steadygpt.training.network.building import deferring_weights
from tests.helpers import SHAPES, random_network

each_shape = pytest.mark.parametrize("shape", SHAPES)


def tokens(length=12):
    return torch.randint(50, (3, length), generator=torch.Generator().manual_seed(1))


def gradients(network):
    torch.manual_seed(2)
    network.zero_grad()
    network.loss(tokens(), tokens().flip(1)).backward()
    return {name: parameter.grad.float() for name, parameter in network.named_parameters()}


@each_shape
def test_a_later_token_never_changes_an_earlier_logit(shape):
    network, before = random_network(shape), tokens()
    for position in range(12):
        after = before.clone()
        after[:, position] = (after[:, position] + 1) % 50
        assert torch.equal(network(before)[:, :position], network(after)[:, :position])
        assert not torch.equal(network(before)[:, position], network(after)[:, position])


@each_shape
@torch.no_grad()
def test_the_cache_gives_the_same_logits_in_pieces_of_any_size(shape):
    network, read = random_network(shape), 0
    caches, whole = network.new_caches(), network(tokens())
    for piece in tokens().split([3, 1, 5, 1, 2], dim=1):
        read += piece.size(1)
        assert_close(network.next_logits(piece, caches), whole[:, read - 1], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_cache_takes_memory_for_the_text_so_far_and_never_for_more_than_the_context():
    cache, one = KVCache(max_length=1000), torch.ones(1, 1, 1, 8)
    for length in range(1, 1001):
        keys, values = cache.extend(length * one, -length * one)
        positions = keys.untyped_storage().nbytes() / (2 * one.nbytes)
        assert length <= positions <= min(2 * length, 1000)
    assert keys[0, 0, :, 0].tolist() == (-values[0, 0, :, 0]).tolist() == list(range(1, 1001))


@each_shape
def test_the_cpu_fast_paths_match_the_plain_computation(shape):
    fast = random_network(shape)
    plain = copy.deepcopy(fast).double()  # the fast paths take only fp32
    assert_close(fast(tokens()), plain(tokens()).float(), atol=1e-4, rtol=1e-4)
    assert_close(gradients(fast), gradients(plain), atol=1e-3, rtol=1e-3)


@each_shape
def test_activation_checkpointing_changes_no_gradient(shape):
    network = random_network(shape, dropout=0.2).train()
    stored = gradients(network)
    network.checkpoint_activations()
    assert_close(gradients(network), stored, atol=0, rtol=0)


@each_shape
def test_from_weights_rebuilds_the_network(shape):
    network = random_network(shape)
    rebuilt = GPT.from_weights(network.shape, network.state_dict()).eval()
    assert torch.equal(rebuilt(tokens()), network(tokens()))
    assert len(list(rebuilt.parameters())) == len(list(network.parameters()))


@each_shape
def test_it_trains_under_bf16_autocast(shape):
    network = random_network(shape)
    exact = gradients(network)
    with torch.autocast("cpu", torch.bfloat16):
        loss = network.loss(tokens(), tokens().flip(1))
    network.zero_grad()
    loss.backward()
    for name, parameter in network.named_parameters():
        assert torch.cosine_similarity(parameter.grad.flatten(), exact[name].flatten(), 0) > 0.98


def test_zero_outputs_make_each_block_the_identity():
    network = GPTModule(50, 12, architecture="modern", zero_init_outputs=True).network
    embedded = network.final_norm(network.token_embedding(tokens()))
    assert torch.equal(network.features(tokens()), embedded)


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match="13 tokens exceed the context of 12"):
        random_network()(tokens(13))


@each_shape
@pytest.mark.parametrize("settings", [{}, {"initialization": "torch"}, {"zero_init_outputs": True}])
def test_it_gets_the_same_first_weights_if_it_is_built_as_shapes_alone(shape, settings):
    def build():
        torch.manual_seed(0)
        return GPTModule(50, 12, n_layers=2, emb_dim=32, **SHAPES[shape], **settings)

    with deferring_weights(fewest_parameters=0):
        deferred = build()
    assert all(weight.is_meta for weight in deferred.parameters())
    deferred.configure_model()
    assert_close(deferred.state_dict(), build().state_dict(), atol=0, rtol=0)


@each_shape
@pytest.mark.parametrize("window", [1, 4, 12, 20])
@torch.no_grad()
def test_a_window_and_added_values_match_a_plain_loop_with_and_without_a_cache(shape, window):
    attention = random_network(shape).blocks[0].attention
    attention.window, attention.q_norm = window, None
    x, added = torch.randn(12, 32), torch.randn(12, 8 * attention.heads[2])
    q, k, v = attention.qkv(x).view(12, -1, 8).split(attention.heads, dim=1)
    v, expected = v + added.view_as(v), torch.zeros(12, 4, 8)
    for time in range(12):
        for head in range(4):
            seen = slice(max(0, time + 1 - window), time + 1), head * k.size(1) // 4
            expected[time, head] = (k[seen] @ q[time, head] / 8**0.5).softmax(0) @ v[seen]
    expected = attention.output(expected.flatten(1))
    for sizes, cache in (([12], None), ([3, 1, 5, 1, 2], KVCache(12))):
        pieces = zip(x[None].split(sizes, 1), added[None].split(sizes, 1), strict=True)
        found = torch.cat([attention(piece, None, cache, values) for piece, values in pieces], 1)
        assert_close(found[0], expected, atol=1e-4, rtol=1e-4)
