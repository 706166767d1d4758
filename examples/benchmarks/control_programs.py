"""The programs that control.py times. Each is a function and its argument."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
from jax import lax
from jax.scipy import linalg
from numpyro.infer.hmc import hmc


class Case(NamedTuple):
    function: Callable[[Any], Any]
    argument: Any
    has_state: bool = False


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tiny_loop() -> Case:
    def relax(argument: Any) -> jax.Array:
        trips, x = argument
        return lax.fori_loop(0, trips, lambda _, x: jnp.tanh(x) + 0.1, x)

    return Case(relax, (1000, normal(64)))


def orbit() -> Case:
    def step(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        return (0.9 * x * (1 - x) + 0.3,) * 2

    return Case(lambda x: lax.scan(step, x, length=20_000)[1], np.float32(0.2))


def conjugate_gradients() -> Case:
    root = normal(256, 256) / 16
    matrix = root @ root.T + np.identity(256, np.float32)
    return Case(lambda b: jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b)[0], normal(256))


def beta() -> Case:
    return Case(lambda key: jax.random.beta(key, 2.0, 3.0, (64,)), jax.random.PRNGKey(0))


def nuts() -> Case:
    """One sample of a logistic regression's weights."""
    features, signs = normal(200, 10), np.sign(normal(200))

    def energy(weights: jax.Array) -> jax.Array:
        return weights @ weights / 2 + jax.nn.softplus(-signs * (features @ weights)).sum()

    start, take_sample = hmc(energy)
    options = {"step_size": 0.02, "adapt_step_size": False, "rng_key": jax.random.PRNGKey(0)}
    return Case(take_sample, start(jnp.zeros(10), 0, **options), has_state=True)


def solve_ode(
    field: Callable[[jax.Array], jax.Array], start: jax.Array, end: float, throw: bool = True
) -> jax.Array:
    term = diffrax.ODETerm(lambda t, y, _: field(y))
    control = diffrax.PIDController(rtol=1e-5, atol=1e-5)
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, end, 0.1, start, stepsize_controller=control, throw=throw
    )
    return solution.ys[0]


def predators(start: jax.Array, throw: bool = True) -> jax.Array:
    return solve_ode(lambda y: y * jnp.stack([1.5 - y[1], y[0] - 3]), start, 10, throw)


def ode() -> Case:
    return Case(lambda start: predators(start), np.ones(2, np.float32))


def odes(count: int) -> Case:
    return Case(jax.vmap(predators), 1 + normal(count, 2) / 10)


def ode_gradient() -> Case:
    return Case(jax.grad(lambda start: predators(start).sum()), np.ones(2, np.float32))


def bfgs() -> Case:
    def rosenbrock(x: jax.Array, _: None) -> jax.Array:
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def minimise(start: jax.Array) -> jax.Array:
        solver = optimistix.BFGS(rtol=1e-4, atol=1e-4)
        return optimistix.minimise(rosenbrock, solver, start, throw=False).value

    return Case(minimise, np.zeros(8, np.float32))


def kalman() -> Case:
    observe = normal(4, 8)

    def step(covariance: jax.Array) -> jax.Array:
        predicted = 0.81 * covariance + jnp.eye(8)
        innovation = linalg.cho_factor(observe @ predicted @ observe.T + jnp.eye(4))
        gain = linalg.cho_solve(innovation, observe @ predicted).T
        return predicted - gain @ observe @ predicted

    return Case(step, np.identity(8, np.float32), has_state=True)


def kalman_filter() -> Case:
    """The means of 1,000 steps."""
    observe = normal(4, 8)

    def step(state: Any, y: jax.Array) -> tuple[Any, jax.Array]:
        mean, covariance = 0.9 * state[0], 0.81 * state[1] + jnp.eye(8)
        innovation = linalg.cho_factor(observe @ covariance @ observe.T + jnp.eye(4))
        gain = linalg.cho_solve(innovation, observe @ covariance).T
        mean += gain @ (y - observe @ mean)
        return (mean, covariance - gain @ observe @ covariance), mean

    return Case(lambda ys: lax.scan(step, (jnp.zeros(8), jnp.eye(8)), ys)[1], normal(1000, 4))


def rollouts() -> Case:
    """The rewards of 1,024 pendulums under a small policy with noise, over 200 steps."""
    first, second = normal(3, 32), normal(32) / 6

    def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        angle, speed = state
        seen = jnp.stack([jnp.cos(angle), jnp.sin(angle), speed])
        push = jnp.tanh(seen @ first) @ second + 0.1 * jax.random.normal(key)
        speed = jnp.clip(0.9 * speed + 0.05 * (push - jnp.sin(angle)), -8, 8)
        return (angle + 0.05 * speed, speed), -(angle**2)

    def reward(key: jax.Array) -> jax.Array:
        start = jnp.float32(1), jnp.float32(0)
        return lax.scan(step, start, jax.random.split(key, 200))[1].sum()

    return Case(jax.vmap(reward), np.asarray(jax.random.split(jax.random.PRNGKey(0), 1024)))


def spectral() -> Case:
    def step(field: jax.Array) -> jax.Array:
        return jnp.fft.irfft2(0.99 * jnp.fft.rfft2(field + (field - field**3) / 100))

    return Case(step, normal(128, 128), has_state=True)


def rnn(length: int = 2000) -> Case:
    weights = normal(64, 64) / 10

    def cell(hidden: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.tanh(hidden @ weights + x), hidden.sum()

    return Case(lambda xs: lax.scan(cell, xs[0], xs)[1], normal(length, 8, 64))


def rnn_gradient() -> Case:
    xs = normal(200, 16)

    def loss(weights: jax.Array) -> jax.Array:
        states = lax.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, xs[0], xs)[1]
        return jnp.mean(states**2)

    return Case(jax.grad(loss), normal(16, 16) / 5)


def neural_ode() -> Case:
    """One step of Adam on a network that is the field of an ODE."""
    network = eqx.nn.MLP(2, 2, 32, 1, activation=jnp.tanh, key=jax.random.key(0))
    weights, structure = eqx.partition(network, eqx.is_array)
    optimizer, starts = optax.adam(1e-4), normal(16, 2)

    def loss(weights: Any) -> jax.Array:
        ends = jax.vmap(lambda y: solve_ode(eqx.combine(weights, structure), y, 1))(starts)
        return jnp.mean((ends - starts[:, ::-1]) ** 2)

    def step(state: Any) -> Any:
        updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    return Case(step, (weights, optimizer.init(weights)), has_state=True)


def gaussian_process() -> Case:
    """The gradient of the log-likelihood of 128 points, by three logarithms of scales."""
    x = np.linspace(0, 10, 128, dtype=np.float32)
    y = np.sin(x) + normal(128) / 10

    def likelihood(logarithms: jax.Array) -> jax.Array:
        height, length, noise = jnp.exp(logarithms)
        kernel = height * jnp.exp(-(((x[:, None] - x) / length) ** 2)) + noise * jnp.eye(128)
        return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros(128), kernel)

    return Case(jax.grad(likelihood), np.float32([0, 0, -2]))


def _by_name(*makers: Callable[[], Case]) -> dict[str, Callable[[], Case]]:
    return {make.__name__: make for make in makers}


SMALL_LOOPS = {
    **_by_name(orbit, tiny_loop, ode),
    **{f"odes_{count}": functools.partial(odes, count) for count in (256, 65_536)},
    **_by_name(bfgs, nuts, kalman_filter, rollouts, rnn, rnn_gradient),
}
PROGRAMS = SMALL_LOOPS | _by_name(
    *(ode_gradient, neural_ode, conjugate_gradients, beta, kalman, spectral, gaussian_process)
)
SCANS = {f"rnn of {n:,}": functools.partial(rnn, n) for n in (100, 997, 1000, 10_000, 100_000)}
