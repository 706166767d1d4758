"""Runs the examples in the package's docstrings."""

import doctest
import importlib
import inspect
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtrees

MODULES = [
    gtrees,
    *(
        importlib.import_module(m.name)
        for m in pkgutil.walk_packages(gtrees.__path__[:1], "gtrees.")
    ),
]


def documented(owner, prefix):
    for name, member in vars(owner).items():
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        is_definition = inspect.isclass(member) or inspect.isfunction(member)
        # The array's forwarding methods are local functions that carry JAX's docstrings.
        if not is_definition or "<locals>" in member.__qualname__:
            continue
        if member is gtrees.Array or member.__module__.partition(".")[0] == "gtrees":
            yield f"{prefix}.{name}", member
            if inspect.isclass(member) and inspect.ismodule(owner):
                yield from documented(member, f"{prefix}.{name}")


def examples():
    names = {}
    for module in MODULES:
        for name, member in [(module.__name__, module), *documented(module, module.__name__)]:
            if ">>>" in (member.__doc__ or ""):
                names.setdefault(member.__doc__, name)
    return {name: text for text, name in names.items()}


EXAMPLES = examples()


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"gtrees": gtrees, "jax": jax, "jnp": jnp, "np": np}
    test = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, 0)
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted > 0 == result.failed


def test_every_public_function_and_class_has_an_example():
    public = {name: getattr(gtrees, name) for name in gtrees.__all__}
    shown = {name for name, each in public.items() if each.__doc__ in EXAMPLES.values()}
    assert shown >= {name for name, each in public.items() if not inspect.ismodule(each)}
