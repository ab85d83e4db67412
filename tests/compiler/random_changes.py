"""Seeded random programs that read Python's state, which is changed at random between the calls.

python -m tests.compiler.random_changes 2000
"""

import random
import sys

import numpy as np

import tinygrad_ko as tk

PRELUDE = """
import collections, dataclasses, math, types
import numpy as np
import tinygrad_ko as tk

g = 1
table, items = {"a": 1, "b": 2, "c": 3}, [1, 2]
ordered, array = collections.OrderedDict(a=1, b=2), np.ones(3)
space = types.SimpleNamespace(a=1, inner=types.SimpleNamespace(b=2))

class Base:
    k = 1
    def method(self): return self.k + 1
    @property
    def computed(self): return self.method() * 2
class Derived(Base): pass
class Other(Base): k = 3
thing = Derived()

@dataclasses.dataclass(slots=True)
class Slotted: a: object = 1
slotted = Slotted()

def enclose(value):
    def get(): return value
    def put(new):
        nonlocal value
        value = new
    return get, put
get, put = enclose(1)

def helper(k=1): return k
weight = tk.Tensor(np.arange(3.0))
"""

#: For each way to read a number, statements that may change it. `{}` is a new number.
READS = {
    "n": [],
    "g": ["g = {}"],
    "table['a']": ["table['a'] = {}", "table = dict(table, a={})"],
    "next(iter(table.values()))": ["k = next(iter(table)); table[k] = table.pop(k)"],
    "table.get('d', 0)": ["table['d'] = {}", "table.pop('d', None)"],
    "list(ordered.values())[0]": ["ordered.move_to_end(next(iter(ordered)))", "ordered['a'] = {}"],
    "items[-1]": ["items.append({})", "items[-1] = {}", "items.reverse()", "items *= 3"],
    "len(items)": ["items.insert(0, {})"],
    "array[1]": ["array[1] = {}", "array = np.full(3, {})"],
    "array.sum()": ["array[:] = array + 1", "array = np.full(4, {})"],
    "space.a": ["space.a = {}"],
    "space.inner.b": ["space.inner.b = {}", "space.inner = types.SimpleNamespace(b={})"],
    "getattr(space, 'c', 0)": ["space.c = {}", "vars(space).pop('c', None)"],
    "thing.k": ["thing.k = {}", "Base.k = {}", "Derived.k = {}", "vars(thing).clear()"],
    "thing.computed": [
        "thing.__class__ = Other",
        "thing = Derived()",
        "Derived.method = lambda self: {}",
        "thing.method = lambda: {}",
        "Base.method.__code__ = (lambda self: self.k - {}).__code__",
    ],
    "slotted.a": ["slotted.a = {}", "slotted = Slotted({})"],
    "get()": ["put({})", "get, put = enclose({})"],
    "helper()": ["helper.__defaults__ = ({},)", "helper = lambda k={}: -k"],
}
NUMBERS = ["0", "1", "2", "3", "-2", "0.5", "2.0", "-1.5", "True", "np.float32(2)", "np.int64(3)"]
OF_NUMBERS = [
    "({} + {})", "({} * {})", "({} - 0.5)", "({} > {})", "(({} > 1) + ({} > 0))", "max({}, {})",
    "({} if {} > 1 else {})", "isinstance({}, int)", "(type({}) is float)", "math.floor({})",
    "np.multiply({}, 2)", "({} // 2)", "abs({})",
]  # fmt: skip
STATEMENTS = [
    "y = y + {}", "y = y * {}", "y = tk.maximum(y, {})", "y = -y if {} else y + 1",
    "y = y + x[int({}) % 3]", "y = y + 1 if y.sum() > {} else y - weight",
    "i = int({}) % 2; y = y + y[i : i + 2].sum()",
    "weight.data = tk.clip(weight + {}, -4, 4)",
    "for _ in range(int({}) % 3): y = y + weight",
]  # fmt: skip


def check(seed):
    rng = random.Random(seed)
    reads = rng.sample(list(READS), 4)

    def filled(template, depth):
        parts = [rng.choice(reads) for _ in range(template.count("{}"))]
        deeper = [filled(rng.choice(OF_NUMBERS), depth - 1) if depth else x for x in parts]
        return template.format(*map(rng.choice, zip(parts, deeper, strict=True)))

    body = "".join(f"    {filled(rng.choice(STATEMENTS), 2)}\n" for _ in range(rng.randint(1, 4)))
    source = f"{PRELUDE}\ndef f(x, n):\n    y = x\n{body}    return y\n"
    changes = ["pass", *(change for read in reads for change in READS[read])]
    usual = rng.choice([NUMBERS[:5], NUMBERS[5:8], NUMBERS])
    script = [
        (rng.choice(changes).format(rng.choice(usual)), rng.choice([0, 1, 2, 3, 0.5]))
        for _ in range(12)
    ]
    runs = []
    for wrap in (lambda f: f, lambda f: tk.jit(f, defer=False)):
        exec(source, scope := {"__name__": "script"})
        f, results = wrap(scope["f"]), []
        for change, n in script:
            exec(change, scope)
            results += [f(tk.arange(3, dtype=np.float32), n).numpy(), scope["weight"].numpy()]
        runs.append(results)
    for expected, got in zip(*runs, strict=True):
        message = f"seed {seed}\n{body}{script}"
        np.testing.assert_allclose(got, expected, 1e-5, 1e-5, strict=True, err_msg=message)
    assert not f.fallbacks, (seed, body, f._fallbacks)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
