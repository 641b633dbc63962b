"""With head="sliced", the logits are torch's, and they exist only if something needs them whole."""

import copy
import io
from functools import partial, reduce
from itertools import product

import numpy
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import slimgrad
from benchmarks.dropit.models import SHAPES
from benchmarks.gpu.steps import alone
from slimgrad.dropit.peak import Meter
from tests.dropit.equations import distance, loss_and_gradients
from tests.models import seeded

CLASSES = 3001
SLICES = 0.6  # The peak of a few slices at once, in units of the logits.
X = torch.randn(4, 60, 8, generator=seeded(0))
LABELS = torch.randint(CLASSES, (4, 60), generator=seeded(1))
LABELS[:, :7] = 5
WEIGHTS = torch.rand(CLASSES, generator=seeded(2))


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.loss = nn.Linear(8, CLASSES), loss

    def forward(self, x):
        logits = self.linear(x)
        return self.loss(logits), logits


def plain(logits, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), LABELS.view(-1), **options)


def step(model, after=lambda loss, logits: loss):
    x = X.clone().requires_grad_()
    model.zero_grad()
    loss, logits = model(x)
    total = after(loss, logits)
    total.backward(torch.rand(total.shape, generator=seeded(3)))
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return {"loss": loss, "logits": logits, "input": x.grad} | gradients


def sliced(loss):
    slimgrad.apply_dropit(model := Head(loss), 0, "keep", head="sliced")
    return model


def check(loss, **options):
    """Return the peak, in units of the logits."""
    stock, model = step(Head(loss), **options), sliced(loss)
    with Meter() as meter:
        ours = step(model, **options)
    assert all(distance(ours[key], stock[key]) < 1e-5 for key in stock)
    return meter.peak / ours["logits"].nbytes


@pytest.mark.parametrize(
    ("reduction", "weight", "smoothing", "ignored"),
    list(product(["mean", "sum", "none"], [None, WEIGHTS], [0.0, 0.2], [-100, 5])),
)
def test_every_option_is_exact_and_holds_no_logits(reduction, weight, smoothing, ignored):
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignored}
    assert check(lambda logits: plain(logits, weight=weight, **options)) < SLICES


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_that_the_script_computes_is_sliced_too(reduction):
    loss = nn.CrossEntropyLoss(WEIGHTS, ignore_index=5, reduction=reduction, label_smoothing=0.1)

    def results(model):
        with Meter() as meter:
            logits = model(X)
            found = loss(logits.view(-1, CLASSES), LABELS.view(-1))
            (gradient,) = torch.autograd.grad(found.sum(), model.weight)
        return found.detach(), gradient, meter.peak / logits.nbytes

    *stock, before = results(model := Head(None).linear)
    slimgrad.apply_dropit(model, 0, "keep", head="sliced")
    *ours, after = results(model)
    assert all(distance(*pair) < 1e-5 for pair in zip(ours, stock, strict=True))
    assert after < SLICES < 3 < before


def test_a_tied_embedding_adds_its_gradient_into_the_heads():
    def results(model):
        with torch.profiler.profile(profile_memory=True) as profile:
            (gradient,) = torch.autograd.grad(plain(model(LABELS)), model[0].weight)
        made = [event.self_cpu_memory_usage for event in profile.events() if "add" in event.name]
        return gradient, max(made) / gradient.nbytes

    model = nn.Sequential(nn.Embedding(CLASSES, 512), nn.Linear(512, CLASSES))
    model[0].weight = model[1].weight
    stock, before = results(model)
    slimgrad.apply_dropit(model, 0, "keep", head="sliced")
    ours, after = results(model)
    assert distance(ours, stock) < 1e-5
    assert after < 1 == before
    peak = slimgrad.memory_report(model, LABELS, labels=LABELS).peak["auto"]
    assert 2 < peak / ours.nbytes < 2.3


def test_classes_may_be_the_second_of_three_dimensions_and_the_loss_a_module():
    loss = nn.CrossEntropyLoss(reduction="none")
    assert check(lambda logits: loss(logits.transpose(1, 2), LABELS)) < SLICES


def hooked(logits):
    logits.register_hook(lambda gradient: gradient.mul_(3).clamp(max=1e-5))
    return plain(logits)


def chosen(z):
    return z.log_softmax(-1).gather(-1, LABELS[: len(z), -z.shape[1] :, None]).squeeze(-1)


def dpo(z):
    better, worse = chosen(z[:, :-1].float()).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (better - worse))


def grpo(z):
    """Row by row, as TRL does to save memory."""
    z = z[:, :-1][:, -40:] / 0.7
    picked = torch.gather(z, dim=-1, index=LABELS[:, -40:, None]).squeeze(-1)
    return picked - torch.stack([torch.logsumexp(row, dim=-1) for row in z])


def by_row(z):
    return torch.stack([chosen(z[i][None]) for i in range(len(z))])


def with_metrics(z):
    with torch.no_grad():
        shifted = z[..., :-1, :].contiguous()
        metrics = (
            shifted.argmax(-1).float().mean() + z.detach()[LABELS > 5].mean() + z.max(-1)[0].sum()
        )
    return plain(z) + 1e-3 * metrics


def entropy(z):
    log_chances = z.log_softmax(-1)
    return -(log_chances.exp() * log_chances).sum(-1)


SLICED = {
    "a z-loss": lambda z: plain(z) + 1e-2 * z.logsumexp(-1).square().mean(),
    "two cross-entropies": lambda z: plain(z) + plain(z, label_smoothing=0.5),
    "a soft cap": lambda z: plain(2 * (z / 2).tanh()),
    "a soft cap and a shift": lambda z: chosen((2 * (z / 2).tanh())[:, :-1]),
    "a shift": lambda z: F.cross_entropy(z[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten()),
    "some tokens": lambda z: F.cross_entropy(z[LABELS > 5], LABELS[LABELS > 5]),
    "banned words": lambda z: plain(z.masked_fill(torch.arange(CLASSES) == 3, -torch.inf)),
    "large logits": lambda z: plain(z * 1e3),
    "a temperature in place": lambda z: plain(z.div_(0.5)),
    "new tensors": lambda z: z.new_zeros(()) + z.new_ones(2).sum() * plain(z),
    "DPO": dpo,
    "GRPO": grpo,
    "log-probabilities by row": by_row,
    "take_along_dim": lambda z: z.log_softmax(-1).take_along_dim(LABELS[..., None], -1),
    "two halves": lambda z: sum(chosen(half).sum() * at for at, half in enumerate(z.chunk(2), 1)),
    "an entropy": entropy,
    "an entropy by softmax": lambda z: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
    "metrics": with_metrics,
}


@pytest.mark.parametrize("use", SLICED)
def test_these_uses_hold_no_logits(use):
    assert check(SLICED[use]) < 1


def overwritten(z):
    earlier, view = z * 2, z[1]
    z[..., 7] = -5
    view.mul_(3)
    return plain(z) + plain(earlier)


WHOLE = {
    "probabilities": lambda z: F.cross_entropy(z.view(-1, CLASSES), WEIGHTS.expand(240, -1)),
    "a teacher": lambda z: F.kl_div(
        z.log_softmax(-1), X @ WEIGHTS.expand(8, -1), reduction="sum", log_target=True
    ),
    "filled classes": lambda z: plain(z.index_fill(-1, torch.tensor([3]), -torch.inf)),
    "fewer words": lambda z: z[..., :100].logsumexp(-1),
    "a sum over tokens": lambda z: z.logsumexp(1),
    "the best few": lambda z: z.topk(5).values,
    "by index": lambda z: z.log_softmax(-1)[0, torch.arange(60), LABELS[0]],
    "a distribution": lambda z: torch.distributions.Categorical(logits=z).log_prob(LABELS),
    "a layer": lambda z: F.gelu(z) @ WEIGHTS,
    "a long chain": lambda z: plain(reduce(lambda y, _: y.sin() + y / 9, range(40), z)),
    "writes through views": overwritten,
    "a hook": hooked,
    "int32 words": lambda z: z.log_softmax(-1).clone().gather(-1, LABELS[..., None].int()),
}


@pytest.mark.parametrize("use", WHOLE)
def test_other_uses_of_the_logits_stay_right(use):
    check(WHOLE[use])


def saved_and_loaded(z):
    torch.save(z, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def as_anothers_data(z):
    (other := torch.empty(0)).data = z.data
    return other + 1


def with_other_data(z):
    z.data = z.data[1:].double()
    return z + 1


READS = {
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "asarray": lambda z: torch.from_numpy(numpy.asarray(z.detach()[:, -1])),
    "tolist": lambda z: torch.tensor(z[0, :2].tolist()),
    "item": lambda z: torch.tensor([z[0, 1, 2].item(), float(f"{z[1, 2, 3]:.7f}")]),
    "equal": lambda z: [torch.equal(z, z * 1), torch.allclose(z, z + 1), z.isfinite().all()],
    "save": saved_and_loaded,
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "data": lambda z: z.data.flip(0),
    "as another's data": as_anothers_data,
    "with other data": with_other_data,
    "set_": lambda z: torch.empty(0).set_(z.detach()) + 1,
    "shared memory": lambda z: z.detach().share_memory_(),
    "strides": lambda z: [y.stride() for y in (z.transpose(0, 1) * 2, z.transpose(0, 1).double())],
    "vmap": lambda z: torch.vmap(lambda k: z.gather(-1, LABELS[..., None]) * k)(WEIGHTS[:2]),
    "bits": lambda z: z.detach().view(torch.int32).view(torch.float32),
    "sampling": lambda z: torch.multinomial(z[:, -1].softmax(-1), 3, generator=seeded(0)),
    "inference mode": torch.inference_mode()(
        lambda z: z[1:].to(torch.double).reshape(-1, CLASSES).softmax(1)
    ),
    "a compiled function": torch.compile(lambda z: plain(z * 2), backend="aot_eager"),
}


@pytest.mark.parametrize("read", READS)
def test_the_logits_can_be_read_in_any_way(read):
    found, wanted = (READS[read](model(X)[1]) for model in (sliced(plain), Head(plain)))
    torch.testing.assert_close(found, wanted)


def by_hand(model, loss):
    loss.backward()
    for weights in model.parameters():
        weights.data -= 100 * weights.grad


def by_another_loss(model, _):
    model(-X)[0].backward()
    torch.optim.SGD(model.parameters(), 100).step()


@pytest.mark.parametrize("tokens", [5, 60])  # Fewer than the width, and more.
@pytest.mark.parametrize("update", [by_hand, by_another_loss])
def test_logits_that_are_read_after_a_step_are_those_from_before_it(update, tokens):
    def late(model):
        model.linear = nn.Linear(8 * 8, CLASSES)
        model.linear.register_forward_pre_hook(lambda _, x: x[0][:, :tokens].repeat(1, 1, 8) * 1)
        loss, logits = model(X)
        update(model, loss)
        return logits[1:].clone(), chosen(logits)

    def loss(logits):
        return chosen(logits).mean()

    torch.testing.assert_close(late(sliced(loss)), late(Head(loss)))


@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_weight_that_changes_unannounced_is_an_error_only_for_who_reads_the_logits(through):
    _, logits = (model := sliced(plain))(X)
    through(model.linear.weight)[5, 3] += 1
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'weight has changed.*head="keep"'):
            logits.sum()
        by_another_loss(model, None)


def test_raw_memory_is_refused():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(sliced(plain)(X)[1].detach())


def test_a_head_may_be_a_product_with_the_embedding():
    class Tied(Head):
        def forward(self, x):
            return self.loss(logits := (x + self.linear.bias[:8]) @ self.linear.weight.T), logits

    slimgrad.apply_dropit(model := Tied(plain), 0, "keep", head="sliced")
    with Meter() as meter:
        ours = step(model)
    torch.testing.assert_close(ours, step(Tied(plain)))
    assert meter.peak < SLICES * ours["logits"].nbytes


def test_the_script_may_use_or_overwrite_the_logits_that_it_gets():
    def overwrite(loss, logits):
        logits.detach().mul_(-2)
        return loss

    check(plain, after=overwrite)
    check(plain, after=lambda loss, logits: loss + logits.square().mean())


def test_the_logits_gradient_can_be_kept_and_differentiated():
    def results(model):
        loss, logits = model(X)
        logits.retain_grad()
        loss.backward(retain_graph=True)
        kept = logits.grad.clone()
        (asked,) = torch.autograd.grad(loss, logits, retain_graph=True)
        (first,) = torch.autograd.grad(loss, model.linear.weight, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), model.linear.bias)
        return kept, torch.from_numpy(asked.numpy()), second

    pairs = zip(results(sliced(plain)), results(Head(plain)), strict=True)
    assert all(distance(*pair) < 1e-5 for pair in pairs)


@pytest.mark.parametrize("x", [X, X.flatten(0, 1)])
def test_a_gradient_that_is_kept_is_a_plain_tensor(x):
    loss, logits = sliced(plain)(x)
    logits.retain_grad()
    loss.backward()
    assert type(logits.grad) is torch.Tensor


def narrowed(gradient):
    copy = gradient.bfloat16()
    gradient.zero_()
    return copy.mul_(1), copy.neg_(), copy


@pytest.mark.parametrize(
    "use", [narrowed, lambda g: [torch.from_dlpack(g)], lambda g: [g.transpose_(0, 1), g]]
)
def test_a_hook_may_treat_the_logits_gradient_as_any_tensor(use):
    def seen(model):
        loss, logits = model(X)
        found = []
        logits.register_hook(lambda g: found.extend(use(g.view_as(g))))
        loss.backward()
        return [x.float() for x in found]

    torch.testing.assert_close(seen(sliced(plain)), seen(Head(plain)), rtol=0.01, atol=1e-9)


def test_gradients_may_be_batched():
    def results(model):
        loss, rows = model(X)[0], torch.eye(240)[:3]
        return torch.autograd.grad(loss, model.linear.weight, rows, is_grads_batched=True)[0]

    loss = partial(plain, reduction="none")
    assert distance(results(sliced(loss)), results(Head(loss))) < 1e-5


@pytest.mark.parametrize("view", [torch.Tensor.numpy, numpy.from_dlpack])
def test_an_array_on_the_logits_memory_stays_valid(view):
    slimgrad.apply_dropit(model := Head(None).linear, "auto")
    array = view((logits := model(X)).detach())
    before, loss = array.copy(), plain(logits)
    logits.detach().mul_(1)
    loss.backward()
    others = [torch.full_like(logits, 7) for _ in range(8)]
    assert not any(x.data_ptr() == array.ctypes.data for x in others)
    assert (array == before).all()


def test_the_script_may_write_into_the_logits_through_numpy():
    def gradient(model):
        array = (logits := model(X)).detach().numpy()
        loss = plain(logits)
        array *= 50
        return torch.autograd.grad(loss, model.weight)[0]

    stock = gradient(model := Head(None).linear)
    slimgrad.apply_dropit(model, "auto")
    assert distance(gradient(model), stock) < 1e-5


def test_no_labels_and_wrong_labels_do_as_in_torch():
    def against(label):
        return sliced(lambda z: F.cross_entropy(z.flatten(0, 1), torch.full((240,), label)))

    results = step(against(-100))
    assert results["loss"].isnan()
    assert not results["input"].any()
    with pytest.raises(IndexError, match="out of bounds"):
        step(against(CLASSES))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize("name", ["Llama", "GPT-2", "T5"])
def test_unmodified_hugging_face_models(name, precision):
    torch.manual_seed(0)
    config = SHAPES[name](small=True)[0].config
    config.update({"vocab_size": 8000, "hidden_size": 8, "num_hidden_layers": 1})
    config.update({"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4})
    config.update({"intermediate_size": 8, "d_ff": 8, "d_kv": 4})
    model = type(SHAPES[name](small=True)[0])(config)
    model.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    batch = {"input_ids": LABELS, "labels": LABELS.where(LABELS != 5, -100)}
    stock = loss_and_gradients(model, batch, autocast=precision == "autocast")
    slimgrad.apply_dropit(model, 0, "keep", head="sliced")
    with Meter() as meter:
        ours = loss_and_gradients(model, batch, autocast=precision == "autocast")
    assert distance(ours[0], stock[0]) < (0.01 if stock[0].dtype is torch.bfloat16 else 1e-6)
    assert distance(ours[1], stock[1]) < (1e-5 if precision == "fp32" else 0.01)
    assert meter.peak < SLICES * LABELS.numel() * 8000 * 4


def test_trainer_in_bf16_never_makes_the_logits(tmp_path):
    """Accelerate casts the model's outputs to fp32."""

    def train(applied):
        torch.manual_seed(0)
        size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = hf.Gemma2Config(
            vocab_size=8000, num_hidden_layers=1, num_key_value_heads=2, head_dim=4, **size
        )
        model = hf.Gemma2ForCausalLM(config)  # It has a soft cap.
        if applied:
            slimgrad.apply_dropit(model, "auto")
        settings = {"use_cpu": True, "bf16": True, "max_steps": 2, "save_strategy": "no"}
        rows = [{"input_ids": row, "labels": row} for row in LABELS]
        trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, **settings), train_dataset=rows)
        with Meter() as meter:
            return trainer.train().training_loss, meter.peak / (LABELS.numel() * 8000 * 2)

    (stock, before), (ours, after) = train(False), train(True)
    assert ours == pytest.approx(stock, rel=1e-4)
    assert after < 1.2 < 7 < before


def test_ddp_that_looks_for_unused_parameters_holds_no_logits():
    """It is Trainer's default, and it clones the model's outputs."""
    stock = step(Head(plain))
    with alone(X.device):
        wrapped = DistributedDataParallel(model := sliced(plain), find_unused_parameters=True)
        with Meter() as meter:
            ours = step(wrapped, lambda _, logits: plain(logits))
    assert distance(model.linear.weight.grad, stock["linear.weight"]) < 1e-5
    assert meter.peak < SLICES * ours["logits"].nbytes
