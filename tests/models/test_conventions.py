"""The estimators as scikit-learn's users expect them, on data as it really comes."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.utils.data import DataLoader, TensorDataset

import pyig
from pyig import GaussianMixture, LayerHMM, RectifiedMixture, check, store

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = (4 * check.draw_mixture(600, 6, 3, True, 3)[0]).round().numpy()  # exact in every dtype


@parametrize_with_checks([GaussianMixture(), RectifiedMixture(), GaussianMixture(algorithm="online")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_pipelines_searches_clones_and_pickles():
    x = check.draw_mixture(900, 5, 3, False, 4)[0].numpy()
    search = GridSearchCV(
        make_pipeline(StandardScaler(), GaussianMixture(random_state=0)), {"gaussianmixture__n_components": [1, 3, 40]}
    )
    assert search.fit(x).best_params_ == {"gaussianmixture__n_components": 3}
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x))
    chain = LayerHMM([3, 2], random_state=0).fit([X, X])
    assert pickle.loads(pickle.dumps(chain)).score([X, X]) == clone(chain).fit([X, X]).score([X, X])


def mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


FORMS = {
    "sliced": lambda x, _: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x, _: x[::-1, ::-1].copy()[::-1, ::-1],
    "transposed": lambda x, _: np.asfortranarray(x),
    "mapped": mapped,
    "big-endian": lambda x, _: x.astype(">f4"),
    "half": lambda x, _: x.astype(np.float16),
    "uint16": lambda x, _: x.astype(np.uint16),
    "int64": lambda x, _: x.astype(np.int64),
    "list": lambda x, _: x.tolist(),
    "bfloat16": lambda x, _: torch.from_numpy(x).bfloat16(),
    "tracked": lambda x, _: torch.from_numpy(x).requires_grad_(),
    "batches": lambda x, _: np.array_split(x, 7),
    "loader": lambda x, _: DataLoader(TensorDataset(torch.from_numpy(x), torch.arange(len(x))), batch_size=128),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_same_data(form, tmp_path):
    data, clean = FORMS[form](X, tmp_path), RectifiedMixture(3, random_state=0).fit(X)
    with warnings.catch_warnings(action="error"):
        model = RectifiedMixture(3, random_state=0).fit(data)
    kind = torch.Tensor if form in ("bfloat16", "tracked", "loader") else np.ndarray
    assert all(isinstance(out, kind) for out in (model.means_, model.predict(data), model.sample(2)[0]))
    np.testing.assert_allclose(model.means_, clean.means_, atol=1e-3)
    np.testing.assert_allclose(model.score_samples(data), clean.score_samples(X), atol=1e-3)


def test_a_stream_of_any_sizes_and_dtypes_that_refills_one_buffer():
    x = np.tile(X, (20, 1)) + np.arange(20 * len(X), dtype=np.float32)[:, None] % 7
    x[:3] = 70_000  # beyond float16, which the next batch has
    parts = np.split(x, [3, 10, 10, 900, *range(1000, len(x), 100)])

    class Source:
        def __iter__(self):
            yield from (parts[0].astype(np.int64), parts[1].astype(np.float16))
            buffer = np.empty_like(x)
            for part in parts[2:]:
                buffer[: len(part)] = part
                yield buffer[: len(part)]

    model = RectifiedMixture(3, random_state=0).fit(x[3:])
    np.testing.assert_allclose(model.score_samples(Source()), model.score_samples(x), rtol=1e-5, atol=1e-3)


def spoilt(value):
    x = np.tile(X, (200, 1))
    x[100_000, 4] = value
    return x


@pytest.mark.parametrize("method", ["fit", "partial_fit", "predict", "predict_proba", "score"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spoilt(np.nan), r"X\[100000, 4\] is NaN"),
        (lambda: np.array_split(spoilt(np.inf), 9), r"X\[100000, 4\] is inf"),
        (lambda: spoilt(-1), r"X\[100000, 4\] is -1.0.*Gaussian"),
        (lambda: [X, X[:, :2]], "Batch 1 of X has widths"),
        (lambda: X[0], "Reshape your data"),
        (lambda: np.ma.masked_equal(X, 0), "masked"),
    ],
)
def test_bad_data_is_located_and_the_model_kept(method, make, message):
    model = RectifiedMixture(3, random_state=0).fit(X)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(make())
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GaussianMixture(9).fit(X[:5]), ValueError, "5 sample.*fewer than n_components=9"),
        (lambda: GaussianMixture().fit(X).predict(X[:, :2]), ValueError, "has 2 features.*expecting 6"),
        (lambda: GaussianMixture(warm_start=True).fit(X).fit(X, sample_weight=0), ValueError, "no rows with weight"),
        (lambda: GaussianMixture().predict(X), NotFittedError, "Call fit"),
        (lambda: GaussianMixture().fit(iter([X])), TypeError, "only once"),
        (lambda: GaussianMixture(update="fast").fit(X), ValueError, "update must be 'exact' or 'paper'"),
        (lambda: GaussianMixture(10**9).fit(X), ValueError, "n_components must be from 1 to 65,536"),
        (lambda: GaussianMixture(2, means_init=X[:3]).fit(X), ValueError, r"means_init must have shape \(2, 6\)"),
        (lambda: GaussianMixture(distributed=True).fit(X), RuntimeError, "init_process_group"),
        (lambda: GaussianMixture(device="meta").fit(X), RuntimeError, "no kernels for meta"),
        (lambda: LayerHMM([2, 2]).fit(X), TypeError, "one .N, D. matrix for each layer"),
        (lambda: LayerHMM([2, 2]).fit([X]), ValueError, "2 entries, but there are 1 layers"),
        (lambda: LayerHMM(2).fit([X, X[1:]]), ValueError, "same rows"),
        (lambda: LayerHMM(2).fit([X, -X]), ValueError, r"X\[1\]\[0, \d\] is -"),
    ],
)
def test_misuse_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_edited_parameters_take_effect():
    model = GaussianMixture(3, random_state=0).partial_fit(X)
    before = model.score(X)
    model.means_ += 100
    assert model.score(X + 100) == pytest.approx(before)
    assert model.partial_fit(X + 100).score(X + 100) > before - 0.1


def test_convergence_is_reported_and_plotted():
    with pytest.warns(ConvergenceWarning):
        assert not GaussianMixture(9, max_iter=2, random_state=0).fit(X).converged_
    model = GaussianMixture(3, random_state=0).fit(X)
    assert model.converged_
    assert list(model.plot_history().lines[0].get_ydata()) == model.history_


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (RectifiedMixture(np.int64(3), means_init=X[:3], random_state=np.random.RandomState(0)), X),
        (GaussianMixture(3, algorithm="online", random_state=0), torch.from_numpy(X)),
        (LayerHMM([3, 2], family=["rectified", "gaussian"], random_state=0), [X, -X]),
    ],
)
def test_a_saved_estimator_opens_whole_and_goes_on(model, data, tmp_path):
    model.fit(data).save(tmp_path / "model.safetensors")
    loaded = pyig.load(tmp_path / "model.safetensors")
    assert (type(loaded), type(loaded.weights_), loaded.history_) == (type(model), type(model.weights_), model.history_)
    assert loaded.score(data) == model.score(data)
    assert loaded.partial_fit(data).score(data) == model.partial_fit(data).score(data)


def test_files_are_safe(tmp_path, monkeypatch):
    path, model = tmp_path / "model.safetensors", GaussianMixture().fit(X)
    model.save(path)
    good = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save(path)
    with monkeypatch.context() as patch:
        patch.setattr(store, "save_file", lambda _, scratch, __: (scratch.write_bytes(b"half"), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            model.save(path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [good]
    path.write_bytes(good[:-9])
    with pytest.raises(ValueError, match="cut short"):
        pyig.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", store.FORMAT_VERSION + 1)
        model.save(path, overwrite=True)
    with pytest.raises(ValueError, match="Upgrade pyig"):
        pyig.load(path)


def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own(tmp_path):
    path, usual, model = tmp_path / "model", tmp_path / "usual", GaussianMixture().fit(X)
    usual.touch()
    model.save(path)
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    model.save(path, overwrite=True)
    assert path.stat().st_mode & 0o777 == 0o640


SHARDED = """
import sys, torch, pyig, pyig.check
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
x = pyig.check.draw_mixture(12_000, 20, 6, True)[0]
shard = x[:1000] if rank == 0 else x[1000:]
settings = dict(random_state=0, max_iter=8, tol=0)
for make, split in (
    (lambda **more: pyig.RectifiedMixture(6, **settings, **more), lambda x: x),
    (lambda **more: pyig.GaussianMixture(6, means_init=x[:6], **settings, **more), lambda x: x),
    (lambda **more: pyig.LayerHMM([4, 5], **settings, **more), lambda x: [x[:, :9], x[:, 9:]]),
):
    alone = make().fit(split(x)) if rank == 0 else None  # would hang if it spoke to the other rank
    together = make(distributed=True).fit(split(shard))
    if alone:
        for name in ("weights_", "means_", "stds_", "history_"):
            torch.testing.assert_close(getattr(together, name), getattr(alone, name), atol=1e-4, rtol=0)
many = pyig.check.draw_mixture(100_000, 64, 200, False, 0.4)[0].double()  # enough for annealing
weight = (torch.arange(len(many)) % 1000 > 0).double()
own, own_weight = (t.tensor_split([30_001])[rank] for t in (many, weight))
annealed = pyig.GaussianMixture(16, distributed=True, random_state=0).fit(own, sample_weight=own_weight)
gains = torch.tensor(annealed.history_).diff()
assert (gains[1:] > 3 * gains[:-1]).any()  # the leap
torch.testing.assert_close(annealed.history_, pyig.GaussianMixture(16, random_state=0).fit(many, None, weight).history_)
online = pyig.RectifiedMixture(6, algorithm="online", distributed=True, **settings).fit(shard)
assert abs(online.score(x) - pyig.RectifiedMixture(6, **settings).fit(x).score(x)) < 0.05
shard[3, 2] = torch.nan if rank else 0
with open(f"{sys.argv[1]}/{rank}.txt", "w") as errors:
    for seed in range(8):  # the start's sample holds the bad row for some
        try:
            pyig.GaussianMixture(6, distributed=True, random_state=seed).fit(shard)
        except ValueError as error:
            print(error, file=errors)
torch.distributed.destroy_process_group()
"""


def test_two_ranks_with_unequal_shards_fit_as_one_process(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    launch += ["--local-addr=127.0.0.1", "--no-python", sys.executable, "-c", SHARDED, tmp_path]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert all((tmp_path / f"{rank}.txt").read_text().count("X[3, 2] is NaN") == 8 for rank in (0, 1))
