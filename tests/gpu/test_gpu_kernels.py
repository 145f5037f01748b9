"""What is computed in another way on a GPU, on the stand-in and against the CPU."""

import copy

import pytest
import torch
from tiny_models import noisy_model, packed, rows_of, save_chat_model

from trainer.host.devices import limit_gpu_allocator
from trainer.models.source import ModelSource
from trainer.models.streaming.frozen import matrices_of, open_frozen
from trainer.objectives.loss import ModelLoss

FLASH = torch.ops.aten._flash_attention_forward.default


def loss_and_gradient(model, batch, device, dtype):
    model = copy.deepcopy(model).to(device)
    loss = ModelLoss(model, dtype, longest_row=80).summed_loss(batch) / batch.trained_tokens
    loss.backward()
    return loss.item(), torch.cat(
        [parameter.grad.flatten() for parameter in model.parameters()]
    ).cpu()


def with_shared_prefix(batch):
    first = 0
    for length in batch.row_lengths:
        batch.inputs[0, first : first + 3], batch.targets[0, first : first + 3] = (7, 8, 9), -100
        first += length
    assert batch.shared_rows().prefixes[1][1] >= 3
    return batch


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("family", ["llama", "granite"])
def test_one_attention_call_gives_what_a_call_for_each_row_does(family, shares, gpu):
    model, batch = noisy_model(family), packed(rows_of(4, 20, 60))
    batch = with_shared_prefix(batch) if shares else batch
    loss, gradient = loss_and_gradient(model, batch, "cpu", torch.float32)
    with gpu() as card:
        found = loss_and_gradient(model, batch, "cuda", torch.float16)
    assert FLASH in card.operations
    assert found[0] == pytest.approx(loss, abs=2e-3)
    assert (found[1] - gradient).norm() < 0.01 * gradient.norm()


@pytest.mark.parametrize(
    ("capability", "changes"),
    [((7, 5), {}), ((8, 6), {"head_dim": 12}), ((8, 6), {"attention_dropout": 0.1})],
)
def test_what_flash_attention_cannot_do_goes_row_by_row(capability, changes, gpu):
    model = noisy_model("llama", **changes)
    with gpu(capability) as card:
        loss, _ = loss_and_gradient(model, packed(rows_of(4, 20)), "cuda", torch.float16)
    assert loss > 0 and FLASH not in card.operations


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_padded_vocabulary_changes_no_loss_or_gradient(family, dtype, gpu):
    cap = {"final_logit_softcapping": 3.0} if family == "gemma2" else {}
    model, batch = noisy_model(family, vocab_size=321, **cap), packed(rows_of(4, 20))
    loss, gradient = loss_and_gradient(model, batch, "cpu", torch.float32)
    with gpu():
        found = loss_and_gradient(model, batch, "cuda", dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    assert found[0] == pytest.approx(loss, abs=tolerance)
    assert (found[1] - gradient).norm() < tolerance * gradient.norm()


def test_a_bfloat16_base_is_no_larger_on_turing(gpu, tmp_path):
    source = ModelSource(save_chat_model(tmp_path, dtype=torch.bfloat16))
    with gpu((7, 5)):
        model = open_frozen(source, "resident", torch.float16, "cuda")
        assert {matrix.whole.dtype for matrix in matrices_of(model)} == {torch.bfloat16}


def test_nf4_unpacks_a_matrix_in_one_call_to_the_values_of_its_tiles(gpu, tmp_path, monkeypatch):
    source = ModelSource(save_chat_model(tmp_path, hidden_size=64))

    def tiles(device):
        model = open_frozen(source, "nf4", torch.float32, device)
        matrix = model.model.layers[0].mlp.up_proj.matrix
        return [tile.cpu() for _, tile in matrix.tiles(torch.float32, "forward")]

    monkeypatch.setattr("trainer.models.streaming.matrices.MOST_TILE_ROWS", 16)
    parts = tiles("cpu")
    with gpu():
        (whole,) = tiles("cuda")
    assert len(parts) == 3 and torch.equal(whole, torch.cat(parts))


def test_torchs_allocator_gets_less_than_the_limit_or_what_is_free(gpu):
    for card, limit in ((gpu(), 600 << 20), (gpu(free_bytes=280 << 20), None)):
        with card:
            limit_gpu_allocator(limit)
            torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(128 << 20, dtype=torch.uint8, device="cuda")


def test_cudnn_attention_is_only_for_fixed_lengths(train, gpu):
    with gpu():
        train(max_steps=1, device="cuda")
        is_on = torch.backends.cuda.cudnn_sdp_enabled()
    assert is_on == (train.pipeline in ("gpt", "continual"))
