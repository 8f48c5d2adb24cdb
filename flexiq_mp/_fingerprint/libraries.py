"""Describes the objects of libraries whose pickles do not show their content.

Such a pickle holds an address, a timing or a cache, or else there is no pickle at all. No library
is imported here: types are known by their top-level package and name, or by a base class's.
"""

import contextlib
import functools
import gc
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from flexiq_mp._fingerprint import tables, units
from flexiq_mp._fingerprint.graph import Shape
from flexiq_mp._pickling.origins import is_user_module

_Content = Callable[[Any], list[Any] | None]


def library_shape(obj: Any) -> Shape | None:
    """Describe an object that has a rule here. Others give None."""
    kind: Any = type(obj)
    if (rule := rule_for(kind)) is None:
        return None
    try:
        content = rule(obj)
    except MemoryError:
        raise
    except Exception:  # Another version of the library has other attributes. Its pickle counts.
        return None
    return None if content is None else Shape("library object", content)


@functools.lru_cache(maxsize=256)
def rule_for(kind: type) -> _Content | None:
    """Find the function that lists what counts about objects of a type, if there is one."""
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next(filter(None, map(_RULES.get, names)), None)


def _fields(*names: str) -> _Content:
    """Make a rule that counts an object's type and these attributes."""
    return lambda obj: [type(obj), *(getattr(obj, name) for name in names)]


def _state_without(*ignored: str) -> _Content:
    """Make a rule that counts an object's type and pickled state, less these attributes."""
    return lambda obj: [type(obj), without(obj.__getstate__(), *ignored)]


def _without_cached(*ignored: str) -> _Content:
    """Make a rule that counts an object's type and attributes, less these and cached properties."""

    def rule(obj: Any) -> list[Any]:
        kind = type(obj)
        cached = [n for n in vars(obj) if type(getattr(kind, n, None)) is functools.cached_property]
        return [kind, without(vars(obj), *ignored, *cached)]

    return rule


def without(state: dict[str, Any], *ignored: str) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name not in ignored}


def is_parallel_numba_ufunc(obj: Any) -> bool:
    """Whether `obj` is a NumPy ufunc that numba has built, and that has lost its Python code."""
    return type(obj).__name__ == "ufunc" and any(
        type(each).__module__ == "numba" for each in gc.get_referents(obj)
    )


def _global_generator(module: str, name: str) -> _Content:
    """Make a rule that counts a module's global generator by name. Tasks never see its state."""
    return lambda obj: [module, name] if obj is getattr(sys.modules[module], name) else None


def _c_function(function: Any) -> list[Any]:
    kinds = [function.restype, *(function.argtypes or ())]
    names = [getattr(kind, "__name__", None) for kind in kinds]
    return [function.__name__, names, function.errcheck]


def _c_library(library: Any) -> list[Any]:
    # A function becomes an attribute when first used, so only those with declared types count.
    declared = {
        name: function
        for name, function in sorted(vars(library).items())
        if isinstance(function, library._FuncPtr)
        and (function.argtypes or function.restype is not library._func_restype_)
    }
    return [type(library), os.path.basename(str(library._name)), declared]


def _numba_function(dispatcher: Any) -> list[Any]:
    # Signatures count where they were declared. The others record earlier calls.
    declared = not getattr(dispatcher, "_can_compile", True) and dispatcher.nopython_signatures
    # Compiling adds the versions of a variable, such as "total.1".
    variables = {name: kind for name, kind in dispatcher.locals.items() if name.isidentifier()}
    return [dispatcher.py_func, variables, dispatcher.targetoptions, declared]


def _numba_ufunc(ufunc: Any) -> list[Any]:
    return [ufunc._dispatcher, ufunc.identity, ufunc._frozen and ufunc.types]


def _numba_gufunc(ufunc: Any) -> list[Any]:
    state = ufunc._reduce_states()
    return [without(state, "cache", "typesigs"), not ufunc.is_dynamic and state["typesigs"]]


def _numba_callback(callback: Any) -> list[Any]:
    compiler = callback._compiler
    return [callback._pyfunc, callback._sig, compiler.targetoptions, compiler.locals]


def _numba_instance(box: Any) -> list[Any]:
    return [box._numba_type_, *(getattr(box, name) for name in box._numba_type_.struct)]


def _tensor(tensor: Any) -> list[Any] | None:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return None  # These reduce to plain tensors and storages.
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # With one element, a tensor is contiguous whatever its stride.
    data = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()
    form = [str(tensor.dtype), str(tensor.device), tensor.requires_grad, *tensor.shape]
    return [type(tensor), *form, data, without(vars(tensor), "_dynamo_static_input_type")]


def _storage(storage: Any) -> list[Any]:
    torch = sys.modules["torch"]
    return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)]


def _torch_module(module: Any) -> list[Any]:
    try:
        state = module.__getstate__()
    except RuntimeError:  # A module with parametrizations refuses.
        state = vars(module)
    # The keys of hooks come from a counter that the whole process shares.
    hooks = {
        name: list(value.values())
        for name, value in state.items()
        if name.startswith("_") and "_hooks" in name and isinstance(value, dict)
    }
    return [type(module), state | hooks]


def _torch_script(function: Any) -> list[Any]:
    nodes = function.graph.findAllNodes("prim::Constant")
    tensors = [node.t("value") for node in nodes if node.output().type().kind() == "TensorType"]
    return [re.sub(r"___torch_mangle_\d+\.", "", function.code), *tensors]


def _torch_script_module(module: Any) -> list[Any]:
    methods = [module._c._get_method(name) for name in module._c._method_names()]
    tensors = [
        dict(module.named_parameters(recurse=False)),
        dict(module.named_buffers(recurse=False)),
    ]
    return [module.original_name, module.training, methods, tensors, dict(module.named_children())]


def _kd_tree(tree: Any) -> list[Any]:
    own = getattr(tree, "__dict__", {})
    return [
        type(tree),
        tree.data,
        tree.leafsize,
        tree.boxsize,
        tree.indices,
        without(own, "_tree"),
    ]


def _search(search: Any) -> list[Any]:
    """Describe a fitted scikit-learn search, without its timings."""
    state = without(search.__getstate__(), "refit_time_")
    # As lists, because what lies under the mask of a parameter's column is arbitrary.
    state["cv_results_"] = {
        name: column.tolist() if name.startswith("param_") else column
        for name, column in state.get("cv_results_", {}).items()
        if not name.endswith(("_fit_time", "_score_time"))
    }
    return [type(search), state]


def _neighbors_tree(tree: Any) -> list[Any]:
    """Describe a scikit-learn tree, without the counters that queries change."""
    state = tree.__getstate__()
    counters = (*tree.get_tree_stats(), tree.get_n_calls())
    return [type(tree), *state[:7], *(state[11:] if state[7:11] == counters else state[7:])]


def _fragment(fragment: Any) -> list[Any]:
    """Describe a part of an Arrow dataset, with its file's state, as only native code opens that.

    Once read, one of Parquet lists all its row groups in place of None.
    """
    build, (*source, last) = fragment.__reduce__()
    is_whole = type(last) is list and last == list(range(fragment.metadata.num_row_groups))
    state = None
    if getattr(fragment.filesystem, "type_name", None) == "local":
        found = fragment.filesystem.get_file_info(fragment.path)
        state = found.size, found.mtime_ns
    return [build, *source, None if is_whole else last, state]


def _check_functions(dispatcher: Any) -> list[Any]:
    """Describe a pandera check, without the built-in forms that the first validation registers."""
    others = {
        kind: function
        for kind, function in dispatcher._function_registry.items()
        if not re.fullmatch(r"pandera\..*\.builtin_checks", function.__globals__["__name__"])
    }
    return [type(dispatcher), dispatcher._name, others]


def _nested_field(field: Any) -> list[Any] | None:
    """Describe a marshmallow field that has only the name of its schema, with that class."""
    if not isinstance(field.nested, str):
        return None
    named = sys.modules["marshmallow.class_registry"].get_class(field.nested, all=True)
    return [type(field), vars(field), named]


def complete_model(cls: Any) -> None:
    """Resolve a pydantic class's forward references, as its first use would."""
    if vars(cls).get("__pydantic_complete__") is False and is_user_module(cls.__module__):
        with contextlib.suppress(Exception):  # Its first use raises this too.
            if hasattr(cls, "model_rebuild"):
                cls.model_rebuild(_parent_namespace_depth=0)
            else:
                sys.modules["pydantic.dataclasses"].rebuild_dataclass(
                    cls, _parent_namespace_depth=0
                )


def revised_members(cls: type) -> dict[str, Any] | None:
    """Give what counts in place of the attributes that a library alters as it uses a class."""
    if isinstance(cls, getattr(sys.modules.get("marshmallow.schema"), "SchemaMeta", ())):
        hooks = vars(cls).get("_hooks", {})  # A look-up leaves an empty list.
        return {"_hooks": {tag: each for tag, each in hooks.items() if each}}
    return None


def _pipeline(nlp: Any) -> list[Any]:
    """Describe a spaCy pipeline, without the words that it has met."""
    data = nlp.to_bytes(exclude=["vocab"]), nlp.vocab.to_bytes(exclude=["strings"])
    own = [each for _, each in nlp.components if is_user_module(each.__module__)]
    kinds = [type(each) for _, each in nlp.components]
    flags = [(flag, get) for flag, get in nlp.vocab.lex_attr_getters.items() if flag < 64]
    # As by `nlp.vocab["cat"].is_stop = True`.
    edited = {(x.text, f) for x in nlp.vocab for f, get in flags if x.check_flag(f) != get(x.text)}
    words = nlp.Defaults.stop_words, edited
    return [type(nlp), type(nlp.tokenizer), *data, nlp.disabled, own, kinds, *words]


# By the module of a decorator's wrapper, its attributes that only record past calls.
WRAPPER_RECORDS = {
    "tenacity": {"statistics"},
    "tenacity.asyncio": {"statistics"},
}

_RULES: dict[str, _Content] = {
    "_box.Box": _numba_instance,
    "_ctypes.CFuncPtr": _c_function,
    "babel.Locale": lambda locale: [type(locale), str(locale)],
    "builtins.SuperLU": _fields("L", "U", "perm_r", "perm_c"),
    "ctypes.CDLL": _c_library,
    "gensim.Dictionary": _state_without("lifecycle_events", "id2token"),
    "gensim.SaveLoad": _state_without("lifecycle_events", "norms", "total_train_time"),
    "jinja2.Environment": _state_without("cache"),
    "loguru.Logger": _fields(),
    "marshmallow.Nested": _nested_field,
    "networkx.Graph": _without_cached("__networkx_cache__"),
    "numba.CFunc": _numba_callback,
    "numba.ClassInstanceType": _fields("class_type"),
    "numba.ClassType": _fields(
        "class_name", "struct", "jit_methods", "jit_props", "jit_static_methods"
    ),
    "numba.DUFunc": _numba_ufunc,
    "numba.DeferredType": _fields("_define"),
    "numba.Dict": lambda mapping: [type(mapping), mapping._dict_type, dict(mapping)],
    "numba.Dispatcher": _numba_function,
    "numba.GUFunc": _numba_gufunc,
    "numba.JitClassType": _fields("class_type", "__bases__"),
    "numba.List": lambda items: [type(items), items._list_type, list(items)],
    "numba.StencilFunc": lambda each: [each.kernel_ir.func_id.func, each.mode, each.options],
    "numba.Type": _fields("key"),
    "numba.UFuncDispatcher": _numba_function,
    "numpy.RandomState": _global_generator("numpy.random.mtrand", "_rand"),
    "pandas.BaseGrouper": _state_without("_cache"),
    "pandas.GroupBy": _state_without("_cache"),
    "pandas.Grouping": _state_without("_cache"),
    "pandera.Dispatcher": _check_functions,
    "pint.GenericPlainRegistry": units.registry_content,
    "pint.PrefixDefinition": _without_cached(),
    "polars.DataFrame": lambda frame: [type(frame), frame.height, *frame.get_columns()],
    "polars.Series": lambda series: [type(series), series.name, *tables.polars_column(series)],
    "pyarrow.Array": tables.arrow_column,
    "pyarrow.ChunkedArray": lambda column: ["chunked", *tables.arrow_column(column)],
    "pyarrow.FileFragment": _fragment,
    "pyarrow.RecordBatch": _fields("schema", "num_rows", "columns"),
    "pyarrow.Table": _fields("schema", "num_rows", "columns"),
    "pydantic.NamespacesTuple": _fields("locals"),
    "random.Random": _global_generator("random", "_inst"),
    "ratelimit.RateLimitDecorator": _state_without("last_reset", "num_calls"),
    "rpds.HashTrieMap": lambda mapping: sorted(mapping.items(), key=lambda pair: repr(pair[0])),
    "rpds.HashTrieSet": lambda members: [frozenset(members)],
    "scipy.Delaunay": _state_without(
        "_transform", "_vertex_neighbor_vertices", "_vertex_to_simplex"
    ),
    "scipy._spbase": _state_without(
        "_has_canonical_format", "_has_sorted_indices", "has_canonical_format"
    ),
    "scipy._dok_base": lambda matrix: None,  # It is a dict too.
    "scipy.cKDTree": _kd_tree,
    "sklearn.BaseSearchCV": _search,
    "sklearn.BinaryTree32": _neighbors_tree,
    "sklearn.BinaryTree64": _neighbors_tree,
    "sklearn.MultiLabelBinarizer": _state_without("_cached_dict"),
    "sklearn._VectorizerMixin": _state_without("_stop_words_id"),
    "spacy.Language": _pipeline,
    "sqlalchemy.Engine": lambda engine: [type(engine), str(engine.url)],  # without its password
    "statsmodels.ModelData": _state_without("_cache"),
    "statsmodels.Results": _state_without("_cache"),
    "torch.Module": _torch_module,
    "torch.OptimizedModule": _fields("_orig_mod"),
    "torch.ScriptFunction": _torch_script,
    "torch.ScriptMethod": _torch_script,
    "torch.ScriptModule": _torch_script_module,
    "torch.Tensor": _tensor,
    "torch.TypedStorage": _fields("dtype", "_untyped_storage"),
    "torch.UntypedStorage": _storage,
    "typing.TypeAliasType": _fields("__name__", "__value__"),
}
