#!/usr/bin/env bash
# Runs a Windows build of CPython under Wine, with this checkout and the test libraries importable.
#
#   tests/systems/wine.sh -m pytest tests/systems
#
# The first call installs what is missing: Wine from apt (as root), CPython from conda-forge (with
# micromamba, mamba or conda) and the libraries from PyPI. Checkouts share that set-up, and may use
# it at the same time.
#
#   WINE_HOME     the folder of the set-up (default: flexiq-mp-wine in the user's cache)
#   WINE_PYTHON   the version of Python (default: 3.12)
set -euo pipefail

checkout=$(cd "$(dirname "$0")/../.." && pwd)
home=${WINE_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/flexiq-mp-wine}
version=${WINE_PYTHON:-3.12}
python=$home/python-$version

export PATH=$PATH:/usr/lib/wine # Debian keeps wine64 and wineserver there.
export WINEDEBUG=-all LC_ALL=C.UTF-8
# Without winedbg a crash ends the process. Without wbemprox `platform` does not ask WMI, which
# crashes Wine 8. Without mountmgr a `stat` takes a third of the time. The C runtime is Microsoft's,
# which comes with CPython.
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe,mountmgr.sys,wbemprox=;ucrtbase=n,b"
unset DISPLAY WAYLAND_DISPLAY
# Each reading of Dask's monitors goes through wineserver, so idle clusters would take much CPU.
export DASK_DISTRIBUTED__{ADMIN__{SYSTEM_MONITOR__,TICK__},WORKER__MEMORY__MONITOR_}INTERVAL=2s
export DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False

find_program() {
    type -P "$@" | head -n 1 || true
}

install_wine() {
    [ -z "$(find_program wine64 wine)" ] || return 0
    if [ "$(id -u)" != 0 ] || [ -z "$(find_program apt-get)" ]; then
        echo "Install 64-bit Wine 8 or later first." >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends wine wine64 >/dev/null
}

install_python() {
    [ ! -e "$python/ready" ] || return 0
    local conda
    conda=$(find_program micromamba mamba conda)
    if [ -z "$conda" ]; then
        echo "Install micromamba, mamba or conda first: Windows CPython comes from conda-forge." >&2
        exit 1
    fi
    rm -rf "$python"
    CONDA_SUBDIR=win-64 CONDA_PKGS_DIRS=$home/downloads MAMBA_ROOT_PREFIX=$home/downloads \
        "$conda" create --quiet --yes --prefix "$python" --override-channels --channel conda-forge \
        "python=$version"
    rm -rf "${python:?}/lib" "$home/downloads" # `lib` holds only pip, and would hide `Lib`.
    touch "$python/ready"
}

install_libraries() {
    local stamp
    stamp=$python/libraries-$(cat "$checkout/pyproject.toml" "$0" | cksum | tr ' ' -)
    [ ! -e "$stamp" ] || return 0
    if [ ! -x "$home/tools/bin/uv" ]; then # pip would read markers as those of Linux.
        python3 -m venv "$home/tools"
        "$home/tools/bin/python" -m pip install --quiet uv
    fi
    (cd "$checkout" && "$home/tools/bin/uv" pip install --quiet --no-cache --system-certs \
        --python "$home/tools/bin/python" --python-version "$version" \
        --python-platform x86_64-pc-windows-msvc --only-binary :all: \
        --target "$python/Lib/site-packages" --requirements pyproject.toml --group test)
    # Dask calibrates its clock by Windows' coarse one. Wine's is fine, so that would never end.
    sed -i 's/^if WINDOWS and sys.version_info < (3, 13):/if False:/' \
        "$python/Lib/site-packages/distributed/metrics.py"
    cat >"$python/Lib/sitecustomize.new" <<'PYTHON'
import _winapi, os, sys

vars(_winapi).pop("CopyFile2", None)  # Wine 8 lacks it, and `shutil.copy2` would crash.


# Wine ends a thread that is writing over 64 KB to a pipe when psutil reads its process's memory.
def write_some(handle, data, overlapped=False, write=_winapi.WriteFile):
    return write(handle, data if overlapped else data[:60_000], overlapped)


_winapi.WriteFile = write_some
sys.path.append(os.environ["WINE_CHECKOUT"])
PYTHON
    mv "$python/Lib/sitecustomize."{new,py} # in one step, as another checkout may be reading it
    touch "$stamp"
}

# Libraries in Rust, such as polars, take their random bytes from a DLL that Wine 8 lacks.
install_dll() {
    [ -e "$python/bcryptprimitives.dll" ] || python3 "$checkout/tests/systems/forwarding_dll.py" \
        "$python/bcryptprimitives.dll" ProcessPrng advapi32.SystemFunction036
}

install_prefix() {
    [ ! -e "$home/prefix/ready" ] || return 0
    WINEPREFIX=$home/prefix "$(find_program wine64 wine)" winecfg -v win10
    WINEPREFIX=$home/prefix wineserver --wait
    touch "$home/prefix/ready"
}

mkdir -p "$home"
(
    flock 9
    install_wine 9>&-
    install_python 9>&-
    install_libraries 9>&-
    install_dll 9>&-
    install_prefix 9>&-
) 9>"$home/lock" >&2

# A prefix of its own gives this call its own wineserver, which takes stray processes with it.
WINEPREFIX=$(mktemp -d)
export WINEPREFIX
trap 'wineserver --kill || true; wineserver --wait; rm -rf "$WINEPREFIX"' EXIT
cp -a "$home"/prefix/{*.reg,.update-timestamp,dosdevices} "$WINEPREFIX"
ln -s "$home/prefix/drive_c" "$WINEPREFIX/drive_c"

export WINE_CHECKOUT=Z:${checkout//\//\\}
export PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX='C:\pycache'
run_python() {
    local code=0
    "$(find_program wine64 wine)" "$python/python.exe" "$@" || code=$?
    wineserver --kill || true # Wine's services hold the pipes below open, and may never exit.
    return "$code"
}

# Through pipes, because Python cannot start when Wine gives it a plain file for its output.
{ run_python "$@" 2>&1 >&3 3>&- | cat >&2; } 3>&1 | cat
