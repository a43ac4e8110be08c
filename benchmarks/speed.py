"""Every speed figure, beside the fastest peer, in one run.

    pip install --no-deps --target PEERS ebmkit torchebm zuko
    python benchmarks/speed.py PEERS --magic magic.npz [--only losses ...] [--device cuda]

The peers live in a folder of their own because ebmkit also imports as `ebm`. magic.npz holds the
arrays `train` and `test`. Run it on an idle machine; it takes about a quarter of an hour.
"""

import argparse
import copy
import itertools
import math
import resource
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peers import AtLevel, Twin, clock, import_peers, race, timed

BATCH, DEPTH, MAGIC_NATS, WANTED_STDERR = 256, 3, -25.15, 0.02
SHAPES = ((2, 128), (10, 128), (43, 256))
SCRIPTS = Path(__file__).parents[1] / "scripts"


def row(work, ours, peer, beside, unit="ms", note="", rate=False):
    ratio = ours / peer if rate else peer / ours
    ours, peer = (value * 1000 if unit == "ms" else value for value in (ours, peer))
    cells = (work, f"{ours:.4g} {unit}", f"{peer:.4g} {unit}", beside, f"{ratio:.1f}×", note)
    print("| " + " | ".join(cells) + " |", flush=True)


def backward(net, loss):
    def step():
        net.zero_grad()
        value = loss()
        getattr(value, "loss", value).backward()

    return step


def contestants(name, twin):
    from ebm import catalog

    kit, other = {
        "exact": lambda: (KIT.ExactScoreMatching(), OTHER.ScoreMatching(twin)),
        "ssm": lambda: (
            KIT.SlicedScoreMatching(n_projections=1),
            OTHER.SlicedScoreMatching(twin, n_projections=1),
        ),
        "dsm": lambda: (
            KIT.DenoisingScoreMatching(0.1),
            OTHER.DenoisingScoreMatching(twin, noise_scale=0.1),
        ),
    }[name]()
    return catalog.named("loss", name)(), {
        "ebmkit": partial(kit, twin),
        "torchebm": other.to(DEVICE),
    }


def our_paths(net, loss, x, compiled=False):
    """The one named ebm is the path that a default run takes on this device."""
    from ebm.training.acceleration import Replayed

    paths = {"ebm": backward(net, partial(loss, net, x))}
    if DEVICE == "cuda":
        graph = Replayed(lambda rows: torch.autograd.grad(loss(net, rows), list(net.parameters())))
        graph(x)
        return {"ebm": partial(graph, x), "with no CUDA graph": paths["ebm"]}
    if compiled:
        torch.compiler.reset()
        paths["compiled"] = backward(net, partial(torch.compile(loss, dynamic=False), net, x))
    return paths


def other_paths(times, best):
    others = [name for name in times if name not in ("ebm", "ebmkit", "torchebm")]
    return [f"{name}: {times[best] / times[name]:.1f}×" for name in others]


def losses():
    from ebm.nets import MLP

    cases = [("exact", shape) for shape in (*SHAPES, (256, 128))]
    for name, (d, width) in cases + list(itertools.product(("ssm", "dsm"), SHAPES)):
        net, x = MLP(d, width, DEPTH).to(DEVICE), torch.randn(BATCH, d, device=DEVICE)
        twin = Twin(net)
        torch.testing.assert_close(twin(x), net(x), rtol=1e-4, atol=1e-4)
        ours, peers = contestants(name, twin)
        steps = {peer: backward(twin, partial(loss, x)) for peer, loss in peers.items()}
        steps |= our_paths(net, ours, x, compiled=d <= width and not OPTIONS.eager)
        times = race(steps)
        best = min(peers, key=times.get)
        notes = other_paths(times, best)
        if name == "exact" and d > 10:
            notes.append(
                f"{exact_flops(d, width) / times['ebm'] / product_rate():.0%} of the product rate"
            )
        row(
            f"`{name}`, d = {d}, width {width}",
            times["ebm"],
            times[best],
            best,
            note="; ".join(notes),
        )


def exact_flops(d, width):
    """Of the tangents' products alone: forward, input gradient and weight gradient."""
    head = 3 * d if d <= width else 2 * width
    return 2 * BATCH * min(d, width) * width * (3 * (DEPTH - 1) * width + head)


@torch.no_grad()
def product_rate():
    from ebm.products import linear

    a, b = torch.randn(2, 1, 2048, 2048, device=DEVICE)
    return (
        2 * 2048**3 / min(race({"ours": lambda: linear(a, b), "torch": lambda: a @ b}, 2).values())
    )


def images():
    from ebm.nets import Conv
    from ebm.training.acceleration import has_bfloat16

    for shape in ((1, 28, 28), (3, 32, 32)):
        net, x = Conv(shape).to(DEVICE), torch.randn(64, *shape, device=DEVICE)
        ours, peers = contestants("dsm", AtLevel(net, 0.1))
        for numbers in ("float32", "bfloat16")[: 1 + has_bfloat16(DEVICE)]:
            cast = torch.autocast(DEVICE, torch.bfloat16, numbers != "float32", cache_enabled=False)
            steps = {name: backward(net, partial(cast(loss), x)) for name, loss in peers.items()}
            times = race(steps | our_paths(net, cast(ours.forward), x), 4)
            best, work = min(peers, key=times.get), f"Images {shape}, {numbers}"
            note = "; ".join(other_paths(times, best))
            row(work, 64 / times["ebm"], 64 / times[best], best, "/s", note, rate=True)


def peak_megabytes(who, d):
    """In a fresh process, above what it needed before the loss."""
    arguments = [sys.executable, __file__, OPTIONS.peers, "--peak", who, str(d)]
    return float(subprocess.check_output(arguments))


def report_peak(who, d):
    from ebm.nets import MLP

    net, x = MLP(d, 128, DEPTH), torch.randn(BATCH, d)
    ours, peers = contestants("exact", Twin(net))
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
    backward(net, partial(peers.get(who, partial(ours, net)), x))()
    status = Path("/proc/self/status").read_text()
    print(int(status.split("VmHWM:")[1].split()[0]) / 1024 - before)


def memory():
    for d in (43, 256):
        peers = {name: peak_megabytes(name, d) for name in ("ebmkit", "torchebm")}
        best = min(peers, key=peers.get)
        note = f"{peak_megabytes('ebm', 3072):.0f} MB at d = 3,072" if d == 256 else ""
        row(f"Memory of `exact`, d = {d}", peak_megabytes("ebm", d), peers[best], best, "MB", note)


def magic_rows():
    arrays = np.load(OPTIONS.magic)
    return torch.tensor(arrays["train"]).double(), torch.tensor(arrays["test"]).double()


def inference():
    """On a trained energy of MAGIC's ten columns, with every chain started at a sample."""
    import ebm
    from ebm.normalizer.importance import by_importance
    from ebm.samplers import HMC, Guided, Ladder, effective_sample_size, run_chains

    fitted = ebm.DensityEstimator(partial(ebm.nets.MLP, width=128), max_steps=3000, random_state=0)
    model = fitted.fit(magic_rows()[0]).density_
    level, target = model.latent.energy, model.latent.target
    twin, start = Twin(level.net, level.sigma), Ladder().draw(target, BATCH, torch.Generator())
    torch.testing.assert_close(twin(start), level(start), rtol=1e-3, atol=1e-3)

    def rate(draw):
        draws, seconds = timed(draw)
        return float(effective_sample_size(draws).min()) / seconds

    def of_peer(sampler, steps):
        return rate(lambda: sampler.sample(twin, start, steps=steps, return_trajectory=True))

    peers = {
        f"HMC, {leaps} × {size}": of_peer(SAMPLERS.HMC(size, leaps), 2000 // leaps)
        for size, leaps in itertools.product((0.05, 0.1, 0.2), (8, 20))
    }
    peers["adaptive MALA"] = of_peer(SAMPLERS.AdaptiveMALA(warmup=100), 1000)
    peers["NUTS"] = of_peer(SAMPLERS.NUTS(warmup=10, max_depth=5), 40)
    best = max(peers, key=peers.get)
    ours, plain = (
        rate(lambda k=kernel: run_chains(level, start, k, 20, 120, 0).draws)
        for kernel in (Guided(target.proposal), HMC(20))
    )
    note = f"with no mixture, by HMC: {plain / peers[best]:.1f}×"
    row("Effective samples", ours, peers[best], f"ebmkit {best}", "/s", note, rate=True)

    log_z, seconds = timed(lambda: by_importance(level, target.proposal, torch.Generator(), 0.015))
    assert log_z.converged and log_z.stderr <= WANTED_STDERR
    full, longer = timed(model.normalize)
    costs = []
    for temperatures in (30, 100, 300, 1000):
        found, took = timed(partial(AIS.ais_log_z, twin, (10,), n_temps=temperatures, n_chains=512))
        if found.ess > 50:  # otherwise its standard error means nothing
            costs.append(took * (found.stderr / WANTED_STDERR) ** 2)
    peer = min(costs, default=math.inf)
    note = f"with the search for hidden mass, to ±{full.stderr:.3f}: {peer / longer:.1f}×"
    row(f"log Z to ±{WANTED_STDERR}", seconds, peer, "ebmkit's annealing", "s", note)


def baselines():
    from sklearn.mixture import GaussianMixture
    from sklearn.neighbors import KernelDensity

    from ebm.baselines import GMM, KDE

    random = np.random.default_rng(0)
    x = random.normal(size=(100_000, 10)) + 2 * random.normal(size=(32, 10)).repeat(3125, 0)
    a, b = random.permutation(x)[:40_000].reshape(2, -1, 10)
    ours, peer = (
        timed(lambda m=kind: m(bandwidth=0.75).fit(a).score_samples(b))
        for kind in (KDE, KernelDensity)
    )
    row("KDE, 20,000 × 20,000, d = 10", ours[1], peer[1], "scikit-learn", "s")
    # The same number of EM steps each, since when they stop depends on luck with the start.
    ours = timed(lambda: GMM(32, restarts=1, max_iter=20, tol=0).fit(x))
    warnings.filterwarnings("ignore", "Best performing initialization did not converge")
    peer = timed(lambda: GaussianMixture(32, max_iter=20, tol=0, random_state=0).fit(x))
    note = f"20 steps; {ours[0].score_samples(x).mean():.2f} against {peer[0].score(x):.2f} nats"
    row("GMM, 100,000 × 10, 32 components", ours[1], peer[1], "scikit-learn", "s", note)


def flow():
    """Ours is a whole fit, log Z included. The flow's clock stops while it is being scored."""
    import zuko

    import ebm
    import ebm.estimators
    import ebm.training.fit  # imports are outside both clocks
    from ebm.transforms.transform import Transform

    train, test = magic_rows()
    for steps in (100, 200, 400, 800, 1600):
        fitted, ours = timed(
            partial(ebm.DensityEstimator(max_steps=steps, anchor=True, random_state=0).fit, train)
        )
        if fitted.score(test) >= MAGIC_NATS:
            break
    whitening = Transform.fit(train, "whiten")
    x, (held, log_det) = whitening.forward(train)[0].float(), whitening.forward(test)
    net = zuko.flows.NSF(10, transforms=3, hidden_features=(128, 128))
    average, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), 2e-3)
    spent, best, peer, misses = 0.0, -math.inf, 0.0, 0
    while best < MAGIC_NATS and misses < 10:
        start = clock()
        for _ in range(50):
            optimizer.zero_grad()
            (-net().log_prob(x[torch.randint(len(x), (BATCH,))]).mean()).backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(net.parameters()), 0.01)
        spent, misses = spent + clock() - start, misses + 1
        with torch.no_grad():
            if (nats := float((average().log_prob(held.float()) + log_det).mean())) > best:
                best, peer, misses = nats, spent, 0
    note = f"{fitted.score(test):.2f} after {steps} steps; the flow has {best:.2f}"
    row(f"Time to {MAGIC_NATS} nats on MAGIC", ours, peer, "zuko", "s", note)


def overhead():
    from ebm.data.toys import toy
    from ebm.evaluation.tables import evaluator_for
    from ebm.training import fit, plan
    from ebm.training.callbacks import Checkpoints, TensorBoardEvents

    module = plan.build(toy("spirals"), plan.Plan(device=DEVICE, anchor=False))
    net, steps = copy.deepcopy(module.net).to(DEVICE), module.schedule.steps
    rows, optimizer = (
        module.problem.rows.to(DEVICE),
        torch.optim.AdamW(net.parameters(), fused=True),
    )

    def bare():
        for _ in range(steps // 2):
            optimizer.zero_grad()
            batch = rows[torch.randint(len(rows), (module.schedule.batch_size,), device=DEVICE)]
            sum(module.noise.terms(module.loss, net, batch).values()).backward()
            optimizer.step()

    with tempfile.TemporaryDirectory() as folder:
        events = TensorBoardEvents(
            Path(folder),
            evaluator_for(module.problem.splits, module.problem.preprocessing, 0),
            50,
            0,
        )
        before = timed(bare)[1]
        with events.writer:
            callbacks = [events, Checkpoints(Path(folder), {})]
            real = timed(lambda: fit.run(module, callbacks, accelerator=DEVICE))[1]
    plain = before + timed(bare)[1]
    note = f"{real / plain - 1:+.0%}, with validation, checkpoints and TensorBoard"
    row("A step with anchor=false", real / steps, plain / steps, "a bare loop", note=note)


def commands():
    def seconds(*arguments, repeats=3):
        run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        return min(timed(run)[1] for _ in range(repeats))

    with tempfile.TemporaryDirectory() as folder:
        run, rows = f"{folder}/run", f"{folder}/rows.csv"
        training = SCRIPTS / "train.py", "model=mlp", "loss=ssm", f"out={run}"
        print(f"\nThe default command: {seconds(*training, repeats=1):.1f} s")
        installed, base = Path(sys.executable).with_name("ebm"), seconds("-c", "import torch")
        print(f"`ebm --help`: {seconds(installed, '--help'):.2f} s; `import torch`: {base:.2f} s")
        for n in (10, 100_000):
            jobs = {
                "sample": (f"n={n}", f"out={rows}", f"model.sample({n})"),
                "score": (
                    f"input={rows}",
                    f"out={folder}/out.csv",
                    f"model.log_prob(x := torch.randn({n}, 2)); model.p_value(x)",
                ),
            }
            for name, (*given, code) in jobs.items():
                ways = {
                    "script": (SCRIPTS / f"{name}.py", f"checkpoint={run}", *given),
                    "installed": (installed, name, f"checkpoint={run}", *given),
                    "Python": ("-c", f"import ebm, torch; model = ebm.load({run!r}); {code}"),
                }
                extra = (
                    f"{way} {seconds(*each, repeats=3 if n < 100 else 1) - base:.2f} s"
                    for way, each in ways.items()
                )
                print(f"{name}, {n} rows, beyond that import: {', '.join(extra)}", flush=True)


if __name__ == "__main__":
    parts = {
        f.__name__: f
        for f in (losses, images, memory, inference, baselines, flow, overhead, commands)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers")
    parser.add_argument("--magic")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", default="cpu", help="for the losses, images and overhead")
    parser.add_argument("--eager", action="store_true", help="skip torch.compile")
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    OPTIONS = parser.parse_args()
    DEVICE, (KIT, SAMPLERS, AIS, OTHER) = OPTIONS.device, import_peers(OPTIONS.peers)
    torch.manual_seed(0)
    if OPTIONS.peak:
        report_peak(OPTIONS.peak[0], int(OPTIONS.peak[1]))
        sys.exit()
    if not OPTIONS.magic and {"inference", "flow"} & {*OPTIONS.only}:
        parser.error("inference and flow need --magic")
    import ebm.nets  # noqa: F401  (before the peers' folder comes back on the path, for zuko)

    sys.path.append(OPTIONS.peers)
    print(f"torch {torch.__version__} on {DEVICE}, {torch.get_num_threads()} threads, ", end="")
    print(f"float32 products at {product_rate() / 1e9:.0f} GFLOP/s\n")
    print("| Work | ebm | Peer | Beside | Ratio | |\n|---|---|---|---|---|---|")
    for part in OPTIONS.only:
        parts[part]()
