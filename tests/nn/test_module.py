import copy
import pickle

import numpy as np
import pytest

import nn
import tinygrad_ko as tk

X = np.ones((2, 3), np.float32)


class Net(nn.Module):
    def __init__(self):
        self.blocks = [nn.Linear(3, 3, bias=False), {"norm": nn.BatchNorm1d(3, affine=False)}]
        self.scale = nn.Parameter([1, 2, 3])
        self.head = nn.Linear(3, 3)
        self.head.weight = self.blocks[0].weight
        self.register_buffer("offset", np.zeros(3, np.float32), persistent=False)

    def forward(self, x):
        return self.head(self.blocks[1]["norm"](self.blocks[0](x))) * self.scale + self.offset


def values(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def test_members_are_found_in_containers_and_tied_weights_count_once():
    net = Net()
    assert [name for name, _ in net.named_parameters()] == ["scale", "blocks.0.weight", "head.bias"]
    assert [name for name, _ in net.named_modules()] == ["", "blocks.0", "blocks.1.norm", "head"]
    assert list(net.parameters(recurse=False)) == [net.scale]
    assert next(net.buffers()) is net.offset
    assert "offset" not in net.state_dict()
    assert {"head.weight", "blocks.0.weight", "blocks.1.norm.running_var"} <= set(net.state_dict())
    assert net.get_submodule("blocks.1.norm") is net.blocks[1]["norm"]


def test_references_to_a_parent_or_to_itself_end():
    net = Net()
    before = list(net.state_dict())
    net.head.owner = net
    net.blocks.append(net.blocks)
    assert list(net.state_dict()) == before
    assert repr(net).count("Linear") == 2
    visited = []
    net.apply(visited.append)
    assert visited == [net.blocks[0], net.blocks[1]["norm"], net.head, net]


def test_a_state_dict_is_a_snapshot():
    net = Net()
    state, before = net.state_dict(), values(net)
    net(X * [[1], [2]])
    net.scale.data -= 1
    with tk.no_grad():
        net.head.bias[0] = 5
    assert values(net) != before
    net.load_state_dict(state)
    assert values(net) == before


def test_loading_copies_arrays_and_keeps_parameters_and_dtypes():
    layer = nn.Linear(1, 1)
    weight, array = layer.weight, np.array([[2.0]])
    layer.load_state_dict({"weight": array, "bias": [1]})
    array[:] = 0
    assert layer.weight is weight
    assert (weight.dtype, values(layer)) == (np.float32, {"weight": [[2]], "bias": [1]})


def test_a_state_that_does_not_fit_lists_the_differences_and_changes_nothing():
    net = Net()
    before, state = values(net), Net().state_dict()
    state |= {"scale": np.ones(4), "extra": 0, "head.weight": np.zeros((3, 3))}
    state["blocks.1.norm.running_var"] = np.array(["a", "b", "c"])
    del state["head.bias"]
    with pytest.raises(RuntimeError) as error:
        net.load_state_dict(state)
    for part in ("(4,)", "missing: head.bias", "unexpected: extra", "tied", "running_var holds"):
        assert part in str(error.value)
    assert values(net) == before


def test_partial_loading_and_one_name_of_a_tied_weight():
    net = Net()
    result = net.load_state_dict({"head.weight": np.eye(3), "extra": 0}, strict=False)
    assert result.unexpected_keys == ["extra"]
    assert "scale" in result.missing_keys
    assert "blocks.0.weight" not in result.missing_keys
    assert net.blocks[0].weight.tolist() == np.eye(3).tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_are_equal_independent_and_still_tied(duplicate):
    net = Net()
    twin = duplicate(net)
    assert values(twin) == values(net)
    assert twin.head.weight is twin.blocks[0].weight
    twin(X).sum().backward()
    twin.scale.data *= 2
    assert net.scale.tolist() == [1, 2, 3]
    assert net.scale.grad is None


def test_casting_keeps_identity_and_integer_buffers():
    net = Net()
    scale = net.scale
    assert net.double().scale is scale
    assert {value.dtype.name for value in net.state_dict().values()} == {"float64", "int64"}
    assert net.float().to("cpu")(X).dtype == np.float32
    with pytest.raises(TypeError, match="floating-point"):
        net.to(int)
    with pytest.raises(ValueError, match="'cpu', not on 'cuda'"):
        net.cuda()


def test_modes_freezing_and_zero_grad():
    net = Net()
    assert not any(module.training for module in net.eval().modules())
    assert all(module.training for module in net.train().modules())
    net.head.requires_grad_(False)
    net(X).sum().backward()
    assert [p.grad is not None for p in net.parameters()] == [True, False, False]
    net.zero_grad()
    assert net.scale.grad is None


def test_an_overridden_train_is_called_on_children():
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    assert not nn.Sequential(Frozen()).train()[0].training


def test_hooks():
    layer, seen = nn.Identity(), []
    handles = [
        layer.register_forward_pre_hook(lambda module, args: args[0] + 1),
        layer.register_forward_hook(lambda *event: seen.append(event)),
        layer.register_forward_hook(lambda module, args, output: output * 10),
    ]
    assert (layer(1), nn.Identity()(1)) == (20, 1)
    for handle in handles:
        handle.remove()
    assert layer(1) == 1
    assert seen == [(layer, (2,), 2)]


def test_sequential_as_a_list():
    a, b, c = nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)
    model = nn.Sequential(a, b, b).append(c)
    assert (len(model), model[-1], list(model[1:3])) == (4, c, [b, b])
    assert model(X).tolist() == c(b(b(a(X)))).tolist()
    assert list(model[2:].state_dict()) == ["3.weight", "3.bias"]
    del model[1]
    model.insert(0, b)[1] = c
    assert list(model) == [b, c, b, c]
    assert nn.Sequential({"first": a}).first is a
    with pytest.raises(TypeError, match=r"Call it: ReLU\(\)"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(TypeError, match="Unpack it"):
        nn.Sequential([a, b])
    with pytest.raises(TypeError, match="Use its layer"):
        nn.Sequential(a, tk.relu)


def test_a_parameter_is_not_lost_by_assignment():
    layer = nn.Linear(2, 2).cpu()
    weight = layer.weight
    for value in (np.eye(2), weight - 0.1):
        with pytest.raises(TypeError, match=r"Linear\.weight is a Parameter.*\.weight\.data ="):
            layer.weight = value
    with tk.no_grad():
        layer.weight -= 0.1
    layer.bias = None
    assert [id(parameter) for parameter in layer.parameters()] == [id(weight)]


def test_dict_and_parameter_containers():
    layers = nn.ModuleDict({"a": nn.Linear(1, 1, bias=False), "b": nn.ReLU()})
    layers["c"] = nn.ParameterList([nn.Parameter(1.0)])
    del layers["b"]
    assert ("a" in layers, "b" in layers, list(layers.keys())) == (True, False, ["a", "c"])
    assert list(layers.state_dict()) == ["a.weight", "c.0"]
    with pytest.raises(KeyError, match="cannot name"):
        layers["train"] = nn.ReLU()


def test_repr():
    assert repr(nn.Sequential(nn.Sequential(nn.Linear(1, 2)), nn.Dropout())).splitlines() == [
        "Sequential(",
        "  (0): Sequential(",
        "    (0): Linear(in_features=1, out_features=2)",
        "  )",
        "  (1): Dropout(p=0.5, inplace=False)",
        ")",
    ]


def test_an_array_assigned_to_a_buffer_is_still_saved():
    norm = nn.BatchNorm1d(2)
    norm.running_mean = np.array([3, 4], np.float32)
    assert values(norm)["running_mean"] == [3, 4]


def test_a_module_list_grows_in_place():
    layers = nn.ModuleList([nn.ReLU()])
    layers += [nn.Linear(1, 1)]
    assert list(layers.state_dict()) == ["1.weight", "1.bias"]


class Gain(nn.Module):
    def __init__(self, **options):
        self.weight = nn.Parameter(np.ones(3), **options)

    def forward(self, x):
        return x * self.weight


class Appending(nn.Module):
    def __init__(self):
        self.layers = []
        self.layers += [Gain(), nn.Linear(3, 3)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(Gain(), nn.Linear(3, 3)),
        lambda: nn.Sequential(nn.Linear(3, 3), nn.Sequential(copy.deepcopy(Gain()))),
        lambda: nn.Sequential(Gain()).append(nn.Linear(3, 3)),
        Appending,
    ],
)
def test_a_parameter_of_numpys_default_dtype_does_not_widen_a_float32_model(build):
    assert {p.dtype.name for p in build().parameters()} == {"float32"}


def test_float64_stays_where_it_is_alone_or_asked_for():
    assert nn.Sequential(Gain(), Gain())[0].weight.dtype == np.float64
    for gain in (Gain(dtype=np.float64), Gain().double()):
        assert nn.Sequential(gain, nn.Linear(3, 3))[0].weight.dtype == np.float64


@pytest.mark.parametrize("run", [lambda f: f, tk.jit])
def test_a_shape_error_names_the_layer(run):
    model = nn.Sequential(nn.ReLU(), nn.Sequential({"head": nn.Linear(5, 2)}))
    place = r"in_features.\nIn Sequential.1.head: Linear\(in_features=5, out_features=2\)$"
    with pytest.raises(ValueError, match=place):
        run(model)(np.ones((2, 3)))
    with pytest.raises(np.exceptions.AxisError, match="In Sequential.0: Flatten"):
        run(nn.Sequential(nn.Flatten(3)))(np.ones((2, 3)))


def test_zero_grad_can_keep_zeros():
    layer = nn.Linear(2, 1)
    layer.weight.grad = np.ones((1, 2))
    layer.zero_grad(set_to_none=False)
    assert (layer.weight.grad.tolist(), layer.bias.grad) == ([[0, 0]], None)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("tracked", [True, False])
def test_backward_hooks_see_and_change_what_pytorchs_do(tracked):
    def run(torch):
        class Pair(torch.nn.Module):
            def forward(self, a, scale, b):
                return self.weight * a * b * scale, a + b * self.weight, "label"

        def hook(module, grad_input, grad_output):
            seen.append([None if g is None else g.tolist() for g in grad_input + grad_output])
            return tuple(None if g is None else g * 10 for g in grad_input)

        layer, seen = Pair(), []
        layer.weight = torch.nn.Parameter(torch.tensor(2.0))
        layer.register_full_backward_pre_hook(lambda _, grads: (-grads[0], *grads[1:]))
        handle = layer.register_full_backward_hook(hook)
        a, b = (torch.tensor([n, 1.0], requires_grad=tracked) for n in (2, 3))
        for _ in range(2):
            first, second, _ = layer(a, 4, b)
            (first.sum() + 5 * second.sum()).backward()
            handle.remove()
        return seen, layer.weight.grad.tolist(), [x.grad.tolist() for x in (a, b) if tracked]

    assert run(tk.torch) == run(pytest.importorskip("torch"))


@pytest.mark.parametrize("run", [lambda f: f, tk.jit])
def test_a_write_to_a_detached_parameter_reaches_it(run):
    average, source = nn.Parameter([8.0]), nn.Parameter([0.0])
    before = average.detach()
    update = run(lambda: average.detach().mul_(0.5).add_(source.detach(), alpha=0.5).sum())
    assert [update().item() for _ in range(3)] == [4, 2, 1]
    assert (average.item(), before.item()) == (1, 8)


@pytest.mark.parametrize("run", [lambda f: f, tk.jit])
def test_a_write_to_a_detached_buffer_reaches_it(run):
    model = nn.BatchNorm1d(2)
    average = copy.deepcopy(model)

    @run
    def follow():
        for kept, seen in zip(average.buffers(), model.buffers(), strict=True):
            kept.detach().copy_(seen.detach())

    for _ in range(2):
        model(tk.randn(4, 2))
        follow()
        assert average.running_mean.tolist() == model.running_mean.tolist() != [0, 0]


def test_a_buffer_registers_itself():
    layer = nn.Identity()
    layer.saved, layer.unsaved = nn.Buffer([1.0]), nn.Buffer([2.0], persistent=False)
    layer = copy.deepcopy(layer)
    assert (list(layer.state_dict()), len(list(layer.buffers()))) == (["saved"], 2)


def test_a_float64_parameter_is_an_ordinary_argument_of_jit():
    assert tk.jit(lambda p: p.sum())(nn.Parameter(np.ones(2))).item() == 2
