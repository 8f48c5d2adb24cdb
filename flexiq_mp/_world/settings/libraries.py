"""The settings and plug-ins of installed libraries."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from flexiq_mp._world.settings.options import Option, Options, Settings, accessors, attribute

_NUMPY_DEFAULTS = {
    "edgeitems": 3,
    "threshold": 1000,
    "floatmode": "maxprec",
    "precision": 8,
    "sign": "-",
    "suppress": False,
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "legacy": False,
    "formatter": None,
    "override_repr": None,
}
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY = {
    "print options": Option(
        lambda np: {k: v for k, v in np.get_printoptions().items() if v != _NUMPY_DEFAULTS.get(k)},
        lambda np, changed: np.set_printoptions(
            **{name: _NUMPY_DEFAULTS.get(name) for name in np.get_printoptions()} | changed
        ),
        {},
    ),
    "error handling": Option(lambda np: np.geterr(), lambda np, v: np.seterr(**v), _NUMPY_ERRORS),
    "error callback": accessors("geterrcall", "seterrcall", None),
    "buffer size": accessors("getbufsize", "setbufsize", 8192),
}


def _flattened(tree: Mapping[str, Any], known: Mapping[str, Any], prefix: str = "") -> Options:
    """pandas' nested options, by their dotted names."""
    options = {}
    for name, value in tree.items():
        if prefix + name in known:
            options[prefix + name] = value
        else:
            options |= _flattened(value, known, f"{prefix}{name}.")
    return options


def _pandas_defaults(pandas: Any) -> Options:
    registered = pandas._config.config._registered_options
    return {name: option.defval for name, option in registered.items()}


def _write_pandas(pandas: Any, name: str, value: object) -> None:
    import warnings

    # An option that is deprecated, or that a package registers which the worker has not loaded.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(KeyError):
        pandas.set_option(name, value)


@functools.cache
def _xarray_defaults(xarray: Any) -> Options:
    """xarray's default options. It keeps no copy of them, so their file is run again."""
    import runpy

    return dict(runpy.run_path(xarray.core.options.__file__)["OPTIONS"])


_REGEX_VERSION_0 = 0x2000

_POLARS_DEFAULTS = {"set_fmt_float": "mixed", "set_thousands_separator": ""}
_POLARS_DEFAULTS |= {"set_decimal_separator": ".", "set_trim_decimal_zeros": False}  # type: ignore[dict-item]
_POLARS_FORMATS = (*_POLARS_DEFAULTS, "set_float_precision")


def _write_polars(polars: Any, name: str, value: Any) -> None:
    if name in _POLARS_FORMATS:
        getattr(polars.Config, name)(value)
    else:  # `Config` keeps its other options in environment variables.
        import json

        polars.Config.load(json.dumps({"environment": {name: value}}))


def _read_polars(polars: Any) -> Options:
    # The number of threads is the worker's own business.
    return {name: v for name, v in polars.Config.state().items() if "THREADS" not in name}


_WINDOW_PARAMS = ("backend", "backend_fallback", "interactive")
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg")


def _read_rc(params: Any) -> Options:
    # Past RcParams' own methods, which would choose a backend.
    return {name: value for name, value in dict.items(params) if name not in _WINDOW_PARAMS}


@functools.cache
def _rc_defaults(matplotlib: Any) -> Options:
    """matplotlib's defaults. `rcParamsDefault` shares lists with `rcParams`, so those are read."""
    defaults = _read_rc(matplotlib.rcParamsDefault)
    with open(os.path.join(matplotlib.get_data_path(), "matplotlibrc"), encoding="utf-8") as file:
        for line in file:
            name, _, text = line.removeprefix("#").partition(":")
            if type(defaults.get(name)) is list:
                defaults[name] = matplotlib.rcParams.validate[name](text.partition("#")[0].strip())
    return defaults


def _read_backend(matplotlib: Any) -> str | None:
    backend = str(dict.get(matplotlib.rcParams, "backend")).lower()
    return backend if backend in _FILE_BACKENDS else None


def _write_autocast(torch: Any, dtype: Any) -> None:
    torch.set_autocast_enabled("cpu", dtype is not None)
    torch.set_autocast_dtype("cpu", dtype or torch.bfloat16)


def _write_inference_mode(torch: Any, is_on: bool) -> None:
    # It can only be entered and left, so a worker keeps the guard.
    if is_on:
        _guards.append(torch.inference_mode())
        _guards[-1].__enter__()
    elif _guards:
        _guards.pop().__exit__(None, None, None)


_guards: list[Any] = []
_TORCH = {
    "default dtype": Option(
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
        "float32",
    ),
    "default device": Option(
        lambda torch: str(torch.get_default_device()),
        lambda torch, name: torch.set_default_device(None if name == "cpu" else name),
        "cpu",
    ),
    "inference mode": Option(lambda t: t.is_inference_mode_enabled(), _write_inference_mode, False),
    "gradients": accessors("is_grad_enabled", "set_grad_enabled", True),
    "anomaly detection": accessors("is_anomaly_enabled", "set_anomaly_enabled", False),
    "determinism": accessors("get_deterministic_debug_mode", "set_deterministic_debug_mode", 0),
    "matmul precision": Option(
        lambda torch: _matmul_precision(torch),
        lambda torch, value: torch.set_float32_matmul_precision(value),
        "highest",
    ),
    "warn always": accessors("is_warn_always_enabled", "set_warn_always", False),
    "autocast": Option(
        lambda torch: torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        _write_autocast,
        None,
    ),
    # It has no getter, but it changes what this thread's arithmetic gives.
    "flush denormal": Option(
        lambda _: sys.float_info.min / 2 == 0, lambda t, on: t.set_flush_denormal(on), False
    ),
    "cudnn.deterministic": attribute("backends.cudnn.deterministic", False),
    "cudnn.benchmark": attribute("backends.cudnn.benchmark", False),
    "mkldnn.enabled": attribute("backends.mkldnn.enabled", True),
    **{
        f"print {name}": attribute(f"_tensor_str.PRINT_OPTS.{name}", default)
        for name, default in [
            *[("precision", 4), ("threshold", 1000), ("edgeitems", 3)],
            *[("linewidth", 80), ("sci_mode", None)],
        ]
    },
}


def _matmul_precision(torch: Any) -> str:
    with contextlib.suppress(RuntimeError):  # Each backend was given its own.
        return str(torch.get_float32_matmul_precision())
    return "highest"


_JAX_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_numpy_rank_promotion": "allow",
}
_GMPY2_OPTIONS = "precision real_prec imag_prec round real_round imag_round emax emin subnormalize"


def _read_gmpy2(context: Any) -> Options:
    """A context's options, without the flags that arithmetic sets."""
    others = (name for name in dir(context) if name.startswith(("trap_", "allow_", "rational_")))
    return {name: getattr(context, name) for name in (*_GMPY2_OPTIONS.split(), *others)}


# Stored with the run. The keys are part of the store's format.
TABLE = {
    "NumPy": Settings.of("numpy", _NUMPY, "numpy pandas scipy sklearn xarray"),
    "SciPy": Settings(
        "scipy.special",
        lambda special: dict(special.geterr()),
        lambda special, name, value: special.seterr(**{name: value}),
        lambda special: dict.fromkeys(special.geterr(), "ignore") | {"memory": "raise"},
        "scipy",
    ),
    "pandas": Settings(
        "pandas",
        lambda pandas: _flattened(pandas.options.d, _pandas_defaults(pandas)),
        _write_pandas,
        _pandas_defaults,
        "pandas geopandas",
        attrgetter("options.d"),
    ),
    "polars": Settings(
        "polars",
        _read_polars,
        _write_polars,
        lambda polars: dict.fromkeys(_read_polars(polars)) | _POLARS_DEFAULTS,
        "polars",
    ),
    "scikit-learn": Settings(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, name, value: sklearn.set_config(**{name: value}),
        attrgetter("_config._global_config"),
        "sklearn imblearn",
    ),
    "matplotlib": Settings(
        "matplotlib",
        lambda matplotlib: _read_rc(matplotlib.rcParams),
        lambda matplotlib, name, value: dict.__setitem__(matplotlib.rcParams, name, value),
        _rc_defaults,
        "matplotlib mpl_toolkits seaborn plotnine cartopy",
        lambda matplotlib: dict(dict.items(matplotlib.rcParams)),
    ),
    "matplotlib's backend": Settings.of(
        "matplotlib", {"backend": Option(_read_backend, lambda m, v: v and m.use(v), None)}
    ),
    "mpmath": Settings.of(
        "mpmath",
        {
            path: attribute(path, default)
            for path, default in [
                *[("mp.prec", 53), ("mp.pretty", False), ("mp.trap_complex", False)],
                *[("mp.rounding", "n"), ("iv.prec", 53), ("iv.pretty", False)],
            ]
        },
        "mpmath sympy",
    ),
    "PyTorch": Settings.of("torch", _TORCH, "torch torchvision torchaudio transformers"),
    "xarray": Settings(
        "xarray",
        lambda xarray: dict(xarray.core.options.OPTIONS),
        lambda xarray, name, value: xarray.core.options.OPTIONS.update({name: value}),
        _xarray_defaults,
        "xarray",
    ),
    "JAX": Settings(
        "jax",
        lambda jax: {name: getattr(jax.config, name) for name in _JAX_DEFAULTS},
        lambda jax, name, value: jax.config.update(name, value),
        lambda _: _JAX_DEFAULTS,
        "jax jaxlib flax optax",
    ),
    "gmpy2": Settings(
        "gmpy2",
        lambda gmpy2: _read_gmpy2(gmpy2.get_context()),
        lambda gmpy2, name, value: setattr(gmpy2.get_context(), name, value),
        lambda gmpy2: _read_gmpy2(gmpy2.context()),
        "gmpy2",
    ),
    "Plotly": Settings.of(
        "plotly.io", {"template": attribute("templates.default", "plotly")}, "plotly"
    ),
    "RDKit": Settings.of(
        "rdkit.Chem",
        {"pickled": accessors("GetDefaultPickleProperties", "SetDefaultPickleProperties", 0)},
        "rdkit",
    ),
    "Pendulum": Settings.of(
        "pendulum", {"locale": accessors("get_locale", "set_locale", "en")}, "pendulum"
    ),
    "langdetect": Settings.of(
        "langdetect", {"seed": attribute("DetectorFactory.seed", None)}, "langdetect"
    ),
    "regex": Settings.of(
        "regex", {"DEFAULT_VERSION": attribute("DEFAULT_VERSION", _REGEX_VERSION_0)}, "regex"
    ),
    "Pillow": Settings.of(
        "PIL.Image", {"MAX_IMAGE_PIXELS": attribute("MAX_IMAGE_PIXELS", 89_478_485)}
    ),
    "Pillow's files": Settings.of(
        "PIL.ImageFile", {"LOAD_TRUNCATED_IMAGES": attribute("LOAD_TRUNCATED_IMAGES", False)}
    ),
}

# By library, the plug-ins that change it when they are imported.
PLUGINS = {
    "h5py": ["hdf5plugin", "bitshuffle.h5"],
    "xarray": ["rioxarray", "cf_xarray", "pint_xarray", "metpy.xarray", "hvplot.xarray"],
    "pandas": ["janitor", "pint_pandas", "db_dtypes", "swifter", "hvplot.pandas"],
    "sklearn": [
        "sklearn.experimental.enable_halving_search_cv",
        "sklearn.experimental.enable_iterative_imputer",
    ],
    "matplotlib": ["cmasher", "cmcrameri.cm", "cmocean", "colorcet", "scienceplots", "seaborn"],
    "PIL.Image": ["pillow_avif", "pillow_jxl"],
    "gymnasium": ["ale_py", "highway_env", "minigrid"],
    "tensorflow": ["tensorflow_io", "tensorflow_text"],
}
ALL_PLUGINS = frozenset(name for names in PLUGINS.values() for name in names)
