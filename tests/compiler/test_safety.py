"""Only what is known to be safe, or is guarded, is compiled. The rest gives eager's result."""

import math
import sys
import time
import types

import numpy as np
import pytest

import nn
import tinygrad_ko as tk

X = np.array([1.0, 2.0, 3.0])
PRELUDE = """
import argparse, collections, contextlib, copy, dataclasses, datetime, enum, fractions, functools
import io, itertools, logging, math, operator, os, pathlib, re, statistics, sys, threading, time
import types, typing, weakref
from concurrent.futures import ThreadPoolExecutor
import numpy as np, nn, tinygrad_ko as tk
def change(i): pass
"""


def run(source, compiled, calls=4):
    """`source` defines `f(x)`, and `change(i)` if Python changes. ` ;; ` ends a line."""
    scope = {"X": X, "__name__": "script"}
    exec(PRELUDE + source.replace(" ;; ", "\n"), scope)
    f = tk.jit(scope["f"]) if compiled else scope["f"]
    results = []
    for i in range(calls):
        results.append(np.array(f(X)))
        scope["change"](i)
    return results, f


def agrees(source, calls=4):
    expected, _ = run(source, False, calls)
    results, f = run(source, True, calls)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6, strict=True)
    return expected, f


@pytest.fixture(autouse=True)
def config(monkeypatch):
    module = types.ModuleType("config")
    monkeypatch.setitem(sys.modules, "config", module)
    monkeypatch.setenv("SOME_SCALE", "1")
    monkeypatch.setattr(math, "tau", math.tau)
    return module


SET_K = "import config ;; config.K = 2 ;; def change(i): config.K = 5 + i ;; "
STEPS = "def f(x): return functools.reduce(lambda y, step: step(y), steps.values(), x) ;; "
OBJECT = "class C: k = 1 ;; class D(C): pass ;; o = D() ;; "
CHANGES = [
    SET_K + "def f(x): from config import K; return x * K",
    SET_K + "def f(x): import config as c; return x * c.K",
    SET_K + "def f(x): return x * getattr(config, 'k'.upper())",
    SET_K + "def f(x): return x * vars(config)['K']",
    SET_K + "def f(x): return x * eval('config.K')",
    "import config ;; vars(config).pop('K', 0) ;; def f(x): return x * getattr(config, 'K', 1) ;; "
    "def change(i): config.K = i + 2",
    "steps = {'a': np.exp, 'b': np.sqrt} ;; " + STEPS + "def change(i): steps['ab'[i % 2]] = "
    "steps.pop('ab'[i % 2])",
    "steps = collections.OrderedDict(a=np.exp, b=np.sqrt) ;; " + STEPS + "def change(i): "
    "steps.move_to_end('ab'[i % 2])",
    "d = {1: 1} ;; def f(x): return x * sum(d) ;; def change(i): d[i + 2] = d.pop(i + 1)",
    "d = collections.defaultdict(int, a=1) ;; def f(x): return x * d['a'] ;; "
    "def change(i): d['a'] += 1",
    "d = {'a': 1} ;; v = d.values() ;; def f(x): return x * sum(v) ;; def change(i): d['a'] += 1",
    "d = {'a': 1} ;; v = types.MappingProxyType(d) ;; def f(x): return x * v['a'] ;; "
    "def change(i): d['a'] += 1",
    "d = {'a': 1} ;; get = d.get ;; def f(x): return x * get('a') ;; def change(i): d['a'] += 1",
    "s = {1} ;; def f(x): return x * sum(s) ;; def change(i): s.add(i + 2)",
    "q = collections.deque([1, 2]) ;; def f(x): return x * q[0] ;; def change(i): q.rotate()",
    "class M: ;;  def g(self, x): return x * 2 ;; m = M() ;; def f(x): return m.g(x) ;; "
    "def change(i): M.g.__code__ = (lambda self, x: x * 3).__code__",
    "def f(x): return x * 2 ;; def change(i): f.__code__ = (lambda x: x * 3).__code__",
    "def f(x, k=1): return x * k ;; def change(i): f.__defaults__ = (i + 2,)",
    "def f(x, *, k=1): return x * k ;; def change(i): f.__kwdefaults__['k'] += 1",
    "os.environ['SOME_SCALE'] = '1' ;; def f(x): return x * int(os.environ['SOME_SCALE']) ;; "
    "def change(i): os.environ['SOME_SCALE'] = str(i + 2)",
    "os.environ['SOME_SCALE'] = '1' ;; def f(x): return x * int(os.getenv('SOME_SCALE', '7')) ;; "
    "def change(i): os.environ.pop('SOME_SCALE', None)",
    "math.tau = 1.0 ;; def f(x): return x * math.tau ;; def change(i): math.tau += 1",
    "def f(x): return abs(x) ;; def change(i): globals()['abs'] = np.exp",
    OBJECT + "def f(x): return x * o.k ;; def change(i): D.k = i + 2",
    OBJECT + "def f(x): return x * o.k ;; def change(i): o.k = i + 2",
    OBJECT + "o.other = 0 ;; def f(x): return x * o.k ;; def change(i): o.__dict__ = {'k': 4}",
    OBJECT + "o.a = 0 ;; def f(x): return x * hasattr(o, 'b') ;; "
    "def change(i): o.b = vars(o).pop('a', 0)",
    OBJECT + "class E: k = 5 ;; def f(x): return x * o.k ;; def change(i): o.__class__ = E",
    OBJECT + "def f(x): return x * bool(o) ;; def change(i): C.__bool__ = lambda self: False",
    OBJECT + "C.k = property(lambda self: 2) ;; def f(x): return x * o.k ;; "
    "def change(i): C.k = property(lambda self: 3)",
    OBJECT + "o.j = 1 ;; get = operator.attrgetter('j') ;; def f(x): return x * get(o) ;; "
    "def change(i): o.j += 1",
    OBJECT + "o.j = 1 ;; def f(x): return x * operator.attrgetter('J'.lower())(o) ;; "
    "def change(i): o.j += 1",
    OBJECT + "o.j = 1 ;; get = getattr ;; def f(x): return x * get(o, 'J'.lower()) ;; "
    "def change(i): o.j += 1",
    OBJECT + "o.j = 1 ;; def f(x): return x * sum([getattr(a, b) for a, b in [(o, 'J'.lower())]]) "
    ";; def change(i): o.j += 1",
    OBJECT + "o.j = 1 ;; def f(x): return x * sum([o][0].__dict__.values()) ;; "
    "def change(i): o.j += 1",
    "class S: __slots__ = 'k', ;; o = S() ;; def f(x): return x * getattr(o, 'k', 1) ;; "
    "def change(i): o.k = i + 2",
    "class A(dict): __getattr__ = dict.__getitem__ ;; o = A(k=1) ;; def f(x): return x * o.k ;; "
    "def change(i): o['k'] += 1",
    "class N(int): pass ;; n = N(2) ;; n.k = 1 ;; def f(x): return x * n.k ;; "
    "def change(i): n.k += 1",
    "@functools.cache ;; def get(): return types.SimpleNamespace(k=1) ;; "
    "def f(x): return x * get().k ;; def change(i): get().k += 1",
    "k = 1 ;; @functools.lru_cache(2) ;; def get(): return k * 1.0 ;; def f(x): return x * get() "
    ";; def change(i): global k; k += 1; get.cache_clear(); get()",
    "k = [1] ;; g = functools.partial(lambda a, x: x * a[0], k) ;; def f(x): return g(x) ;; "
    "def change(i): k[0] += 1",
    "k = [1] ;; g = np.vectorize(lambda a: a * k[0]) ;; def f(x): return x * g(X) ;; "
    "def change(i): k[0] += 1",
    "a = np.array([[1], None], object) ;; def f(x): return x * a[0][0] ;; "
    "def change(i): a[0][0] += 1",
    "p = nn.Parameter(X, False) ;; def f(x): return x * getattr(p, 'scale', 1) ;; "
    "def change(i): p.scale = i + 2",
    "k = [1] ;; def f(x): return tk.scan(lambda c, y: (c * k[0] + y, c), x[0], x)[0] ;; "
    "def change(i): k[0] += 1",
    "k = 1.0 ;; def body(c): return c + k ;; def change(i): global k; k += 1 ;; "
    "def f(x): return tk.while_loop(lambda c: c.sum() < 20, body, x)",
    "class K: pass ;; key = K() ;; d = weakref.WeakKeyDictionary({key: 1}) ;; "
    "def f(x): return x * d[key] ;; def change(i): d[key] += 1",
    "k = [1] ;; class C: ;;  @tk.no_grad() ;;  def __call__(self, x): return x * k[0] ;; f = C() "
    ";; def change(i): k[0] += 1",
    "o = collections.UserDict(a=1) ;; def f(x): return x * o['a'] ;; def change(i): o['a'] += 1",
    OBJECT + "def f(x): return x * float('{0.k}'.format(o)) ;; def change(i): C.k += 1",
    OBJECT + "class E: k = 5 ;; def f(x): return x * o.k ;; def change(i): D.__bases__ = (E,)",
    OBJECT + "o.j = 1 ;; def f(x): b = copy.copy(o); return x * sum(vars(b).values()) ;; "
    "def change(i): o.j += 1",
    "a, b = types.SimpleNamespace(k=1), types.SimpleNamespace(k=1) ;; "
    "def f(x): return x * (a == b) ;; def change(i): a.k += 1",
    "a = types.SimpleNamespace(k=1) ;; def f(x): return x * len(f'{a}') ;; "
    "def change(i): a.k *= 10",
    "a = np.ones(6) ;; v = a[:3] ;; def f(x): return x * v.base.sum() ;; def change(i): a[5] += 1",
    "def g(): pass ;; def f(x): return x * len(g.__name__) ;; def change(i): g.__name__ += 'a'",
    "def g(): pass ;; def f(x): return x * getattr(g, 'k', 1) ;; def change(i): g.k = i + 2",
    "def f(x): ;;  try: return x * k ;;  except NameError: return x ;; "
    "def change(i): global k; k = i + 2",
    "log = logging.Logger('a', 30) ;; def f(x): return x * log.getEffectiveLevel() ;; "
    "def change(i): log.setLevel(40 + i)",
]


@pytest.mark.parametrize("source", CHANGES)
def test_a_change_in_python_is_followed_by_compiled_code(source):
    expected, _ = agrees(source)
    assert not np.array_equal(expected[0], expected[1])


UNKNOWN = [
    "counter = itertools.count() ;; def f(x): return x * (next(counter) >= 5)",
    "step = itertools.count().__next__ ;; def f(x): return x * (step() >= 5)",
    "o = {'a': [iter(range(99))]} ;; def f(x): return x * (next(o['a'][0]) >= 5)",
    "g = (i for i in range(99)) ;; def f(x): return x * (next(g) >= 5)",
    "g = functools.partial(next, itertools.count()) ;; def f(x): return x * (g() >= 5)",
    "c = itertools.cycle([0] * 5 + [1]) ;; def f(x): ;;  for k in c: return x * k",
    "s = io.StringIO('0000012345') ;; def f(x): return x * int(s.read(1))",
    "local = threading.local() ;; local.k = 1 ;; def f(x): return x * local.k ;; "
    "def change(i): local.k += 1",
    "k = 1 ;; def f(x): return x * globals()['k'] ;; def change(i): global k; k += 1",
    "r = np.random.default_rng(0) ;; def f(x): return x * r.spawn(1)[0].random()",
    "lock = threading.Lock() ;; def f(x): return x * lock.locked() ;; "
    "def change(i): lock.acquire(False)",
    "def f(x): return x * (time.time() > 0)",
    "def f(x): from time import perf_counter; return x * (perf_counter() > 0)",
    "def f(x): return x * (datetime.datetime.now().year > 0)",
    "def f(x): return x * os.path.exists('.')",
    "def f(x): return x * pathlib.Path('.').exists()",
    "def f(x): return x * (np.random.default_rng().random() < 2)",
    "def f(x): return x * (len(os.urandom(1)))",
    "def f(x): ;;  with ThreadPoolExecutor(1) as pool: return pool.submit(np.exp, x).result()",
    "def f(x): ;;  try: return x * (time.time() > 0) ;;  except BaseException: return -x",
    # What the trial did to Python before it was stopped is taken back.
    "o = types.SimpleNamespace(n=0, log=[], a=np.zeros(1), seen=set()) ;; def f(x): ;;  o.n += 1; "
    "o.log.append(1); o.a += 1; o.seen.add(o.n); o.new = getattr(o, 'new', 0) + 1 ;;  time.time() "
    ";;  return x * (o.n + len(o.log) + o.a + len(o.seen) + o.new)",
    "n = 0 ;; def f(x): ;;  global n; n += 1 ;;  time.time() ;;  return x * n",
    "rng = np.random.default_rng(0) ;; def f(x): ;;  k = rng.random() ;;  time.time() ;;  "
    "return x * k",
]


@pytest.mark.falls_back
@pytest.mark.parametrize("source", UNKNOWN)
def test_what_is_not_known_to_be_safe_runs_eagerly_with_one_warning(source):
    with pytest.warns(UserWarning, match="runs f eagerly, since it uses .*<string>:") as caught:
        _, f = agrees(source, calls=8)
    assert (f.fallbacks, f.compilations, len(caught)) == (8, 0, 1)
    assert type(f(X)) is np.ndarray
    assert "jit can neither guard" in f.explain(X).reason


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:jit runs")
def test_files_and_printing_act_at_each_call(tmp_path, capsys):
    file = tmp_path / "k.npy"
    loading = tk.jit(lambda x: x * np.load(file))
    printing = tk.jit(lambda x: print(x.sum().item()))
    for k in (1, 2, 3):
        np.save(file, k)
        mapped = np.load(file, mmap_mode="r") if k == 1 else mapped  # noqa: F821
        printing(loading(X))
    assert capsys.readouterr().out.split() == ["6.0", "12.0", "18.0"]
    assert tk.jit(lambda x: x * mapped[()]).explain(X).reason


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:jit runs")
def test_a_call_that_runs_eagerly_gives_tensors_if_it_involves_any():
    model = nn.Linear(3, 1)
    with tk.no_grad():
        assert type(tk.jit(lambda x: time.time() and model(x))(X)) is tk.Tensor
    assert type(tk.jit(lambda x: time.time() and tk.grad(tk.sum)(x))(X)) is np.ndarray


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:jit runs")
def test_a_function_that_prints_only_at_first_is_compiled_later(capsys):
    told = []

    @tk.jit
    def f(x):
        if not told:
            told.append(True)
            print("once")
        return x + 1

    for _ in range(4):
        np.testing.assert_array_equal(f(X), X + 1)
    assert (f.fallbacks, f.compilations, capsys.readouterr().out) == (1, 1, "once\n")


def test_without_deferring_an_unknown_use_is_an_error():
    with pytest.raises(tk.JitError, match=r"uses time.time.*test_safety.py:\d+"):
        tk.jit(lambda x: x * time.time(), defer=False)(X)


def test_a_refused_function_leaves_python_as_it_was():
    state, rng = types.SimpleNamespace(count=0), np.random.default_rng(0)

    def f(x):
        state.count += 1
        state.last = x * rng.random()

    with pytest.raises(tk.JitError):
        tk.jit(f)(X)
    assert (vars(state), rng.random()) == ({"count": 0}, np.random.default_rng(0).random())


def test_fit_trains_both_layers_of_a_model_that_tosses_a_fresh_coin():
    class Tossing(nn.Module):
        def __init__(self):
            self.heads, self.tails = nn.Linear(3, 2), nn.Linear(3, 2)

        def forward(self, x):
            return (self.heads if np.random.default_rng().random() < 0.9 else self.tails)(x)

    model = Tossing()
    before = [p.numpy() for p in model.parameters()]
    data = np.ones((400, 3), "f"), np.zeros(400, int)
    with pytest.warns(UserWarning, match="without compiling"):
        nn.fit(model, data, epochs=1, batch_size=1, compile=True)
    assert all((p.numpy() != old).all() for p, old in zip(model.parameters(), before, strict=True))


ORDINARY = [
    "@dataclasses.dataclass(frozen=True) ;; class C: k: float = 2.0 ;; c = C() ;; "
    "def f(x): return x * dataclasses.replace(c, k=3).k * dataclasses.asdict(c)['k'] * (c == C())",
    "@dataclasses.dataclass(slots=True) ;; class C: y: object ;; def f(x): return C(x * 2).y",
    "class P(typing.NamedTuple): y: object ;; def f(x): return P(x)._replace(y=x * 2).y",
    "c = argparse.Namespace(k=2, out=pathlib.Path('.'), file=sys.stdout) ;; "
    "def f(x): return x * c.k * getattr(c, 'j', 1)",
    "c = {'k': 2, 'out': pathlib.Path('.'), 'type': np.float32, 'act': nn.ReLU} ;; "
    "def f(x): return x * copy.deepcopy(c)['k']",
    "class Mode(enum.Enum): A = 1; B = 2 ;; mode = Mode.B ;; "
    "def f(x): return x * mode.value if mode is Mode('B' and 2) else x",
    "def f(x): return x * math.sqrt(2) * math.prod(x.shape) + statistics.mean([1, 2])",
    "def f(x): return x * float(fractions.Fraction(1, 3)) * len(re.findall('a', 'aa'))",
    "def f(x): return x @ np.linalg.inv(np.diag(np.r_[1:4])) + np.finfo(x.dtype).eps",
    "def f(x): return x * np.random.default_rng(0).normal(size=3)",
    "def f(x): import numpy as np; import math; return np.exp(x) * math.pi",
    "def f(x): return sum(a * b for a, b in itertools.product([x, -x], range(3)))",
    "def f(x): return sum(x * n for n, _ in zip(itertools.count(), 'ab')) * max(map(abs, [1, -2]))",
    "def f(x): return x * collections.Counter('aab')['a'] * len(f'{x.shape}')",
    "@contextlib.contextmanager ;; def scope(): yield 2 ;; def f(x): ;;  with scope() as k, "
    "np.errstate(all='ignore'), tk.no_grad(), contextlib.nullcontext(): return x * k",
    "lock = threading.Lock() ;; def f(x): ;;  with lock: return x * 2",
    "log = logging.getLogger('quiet') ;; def f(x): log.debug('%s', x.shape); return x * 2",
    "verbose = False ;; def f(x): ;;  if verbose: ;;   print(time.time()) ;;  return x * 2",
    "def f(x): ;;  match x.shape: ;;   case (int(n),): return x * n",
    "@functools.singledispatch ;; def g(x): return x * 2 ;; def f(x): return g(x)",
    "class C: ;;  @functools.cached_property ;;  def k(self): return np.arange(3) ;; c = C() ;; "
    "def f(x): return x * c.k",
    "import abc ;; class B(abc.ABC, typing.Generic[typing.AnyStr]): ;;  @classmethod ;;  "
    "def a(cls): return 2 ;;  @staticmethod ;;  def b(): return 3 ;; class C(B): ;;  "
    "def __call__(self, x): return x * super().a() * self.b() ;; f = C()",
    "class M(nn.Module): ;;  def __init__(self): self.data, self.w = iter([]), nn.Parameter(X, "
    "False) ;;  def forward(self, x): return x * sum(self.parameters()) ;; f = M()",
    "class T: ;;  data, w = None, tk.Tensor(X) ;;  def f(self, x): return x * g(self.w) ;; "
    "def g(w): return w.data ;; t = T() ;; t.data = iter([]) ;; f = t.f",
    "g = tk.jit(lambda x: x * 2) ;; def f(x): return g(x) + tk.vmap(np.exp)(x)",
]


@pytest.mark.parametrize("source", ORDINARY)
def test_ordinary_python_compiles_once(source):
    assert agrees(source)[1].compilations == 1
