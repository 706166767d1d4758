"""Solves an ODE of predators and prey for 100,000 pairs of rates with Diffrax, and plots them.

    python examples/sweep_predators.py [--plot sweep.png]

On a GPU the whole sweep is one kernel, in which each member takes its own steps.
"""

import argparse
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import gtrees

YEARS = 20


def slope(_: jax.Array, counts: jax.Array, rates: tuple[jax.Array, jax.Array]) -> jax.Array:
    (prey, predators), (births, deaths) = counts, rates
    return jnp.stack([prey * (births - predators), predators * (prey - deaths)])


def solve(births: jax.Array, deaths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the prey that there is at the end, and the number of steps."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Tsit5(),
        t0=0,
        t1=YEARS,
        dt0=0.1,
        y0=jnp.array([1.0, 0.4]),
        args=(births, deaths),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
    )
    return solution.ys[0, 0], solution.stats["num_steps"]


@gtrees.jit
def sweep(births: jax.Array, deaths: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(jax.vmap(solve, (0, None)), (None, 0))(births, deaths)


def plot(path: str, births: np.ndarray, deaths: np.ndarray, maps: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 2), maps.items(), strict=True):
        figure.colorbar(axes.pcolormesh(births, deaths, values))
        axes.set(title=title, xlabel="Birth rate of the prey", ylabel="Death rate of the predators")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--grid", type=int, nargs=2, default=(400, 250), help="how many of each rate"
    )
    parser.add_argument("--plot", default="sweep.png", help="where to save the picture")
    options = parser.parse_args()
    births, deaths = (np.linspace(0.5, 3, count, dtype=np.float32) for count in options.grid)
    jax.block_until_ready(sweep(births, deaths))
    began = time.perf_counter()
    prey, steps = jax.device_get(sweep(births, deaths))
    seconds = time.perf_counter() - began
    print(gtrees.explain(sweep))
    counts = f"with {steps.min()} to {steps.max()} steps"
    print(f"Solved {prey.size:,} ODEs in {1e3 * seconds:.2f} ms, {counts}.")
    plot(options.plot, births, deaths, {f"Prey after {YEARS} years": prey, "Steps": steps})


if __name__ == "__main__":
    main()
